// train SETTINGS.json ROWS.jsonl: trains a drafter, and checks what the trainer reports on the way.
// clang-format off
#include "train/trainer.h"  // first, to show that it stands alone
// clang-format on

#include <cassert>
#include <fstream>

using namespace blockdraft;

namespace {

std::vector<Row> read_rows(const std::string& path) {
  std::ifstream file(path);
  require(file.is_open(), "Cannot open ", path, ".");
  std::vector<Row> rows;
  for (std::string line; std::getline(file, line);) {
    const std::string origin = concat(path, ":", rows.size() + 1);
    const Config row(parse_json(line, origin), origin);
    rows.push_back(
        {.tokens = row.get<std::vector<int32_t>>("input_ids"), .trained = row.get<std::vector<uint8_t>>("loss_mask")});
  }
  return rows;
}

/// Every field, in the order that designated initialisers depend on.
TrainSettings every_setting(const std::string& target) {
  return {.target = target,
          .out = "every-setting",
          .device = "cpu",
          .precision = "fp32",
          .kernels = "twins",
          .seed = 1,
          .cache_dir = "cache",
          .arch = "dflash",
          .init = std::nullopt,
          .layers = 2,
          .block_size = 4,
          .window = 8,
          .full_layers = std::vector<int64_t>{1},
          .causal = "none",
          .taps = TrainSettings::List<int64_t>({1, 2}),
          .mask_token_id = 30,
          .mlp_width = 8,
          .steps = 1000,
          .epochs = 1.0,
          .batch_tokens = 64,
          .anchors = 5,
          .accumulate = 2,
          .loss = "kl",
          .weighting = "decay",
          .gamma = 3.0,
          .optimizer = "muon",
          .lr = 1e-3,
          .warmup = 0.1,
          .weight_decay = 0.01,
          .clip = 2.0,
          .held_out = 0.2,
          .eval_prompts = 4,
          .eval_tokens = 64,
          .eval_every = 0,
          .save_every = 0,
          .keep_checkpoints = 1,
          .target_devices = std::vector<std::string>{"cpu"},
          .drafter_devices = std::vector<std::string>{"cpu", "cpu"},
          .sync_every = 1,
          .chunk_anchors = 2,
          .head_rows = 6,
          .cache_features = "none",
          .graphs = false,
          .deterministic = true,
          .host_staging = false,
          .stall_timeout = 600.0};
}

void check_settings(TrainSettings settings) {
  settings.validate();
  assert(TrainSettings::from_json(settings.to_json()).to_json() == settings.to_json());
  assert(settings.identity().at("lr") == settings.lr && !settings.identity().contains("out"));
  assert(TrainSettings::schema().at(0).contains("name") && flag_of("batch_tokens") == "--batch-tokens");

  // Users read the optional fields as optionals, and the others as plain values.
  assert(settings.layers.value_or(0) == 2 && *settings.arch == "dflash" && !settings.init.has_value());
  assert(settings.lr * settings.warmup * settings.epochs * settings.clip * settings.held_out > 0);
  assert(settings.batch_tokens % 64 == 0 && settings.loss.size() == 2 && settings.optimizer.starts_with("mu"));

  settings.block_size = 1;
  try {
    const Trainer refused(settings);
    assert(false);
  } catch (const UserError& error) {
    assert(std::string(error.what()).find("--block-size") != std::string::npos);
  }
}

void check_recipe(const Recipe& recipe) {
  const TargetConfig& target = recipe.target;
  assert(target.family == "llama" && target.vocabulary == 32 && target.hidden == 16 && target.layers == 5);
  assert(target.heads == 2 && target.kv_heads == 1 && target.head_size == 8 && target.mlp_width == 16);
  assert(target.max_positions > 0 && target.stop_tokens.size() == 1);

  const DrafterConfig& drafter = recipe.drafter;
  assert(drafter.block_size == 4 && drafter.drafts() == 3 && drafter.mask_token == 30 && drafter.layers.size() == 2);
  assert(drafter.taps == *recipe.settings.taps && drafter.feature_width() == 32);

  const TrainSettings& settings = recipe.settings;
  assert(*settings.layers == 2 && settings.precision.value() == "fp32" && settings.batch_tokens == 64);
  assert(recipe.anchors() == 5 && recipe.accumulate() == 2 && recipe.target_depth() == 5);
  assert(recipe.loss.needs_teacher());
}

void check_plan(const Plan& plan) {
  plan.require_fit();
  assert(plan.fits() && plan.remedies.empty() && plan.precision == ops::Precision::kFp32);
  assert(plan.target_devices.size() == 1 && plan.drafter_devices.size() == 2 && plan.drafter_devices[0].is_cpu());
  assert(plan.chunk_anchors == 2 && plan.head_rows == 6 && plan.slots > 0 && plan.step_seconds > 0);
  assert(plan.to_json().at("warnings").size() == plan.warnings.size());

  const DevicePlan& device = plan.devices.at(0);
  assert(device.device.is_cpu() && device.targets == 1 && device.drafters == 2 && device.fits());
  const Card& card = device.card;
  assert(!card.name.empty() && card.free_bytes > device.peak_bytes);
}

/// Uses every callback, and stops the run after its first step.
void stop_early(const TrainSettings& settings, const std::vector<Row>& rows) {
  int gathers = 0;
  const Cluster cluster{.rank = 0, .size = 1, .process_group = "", .gather = [&](const Json& own) {
                          ++gathers;
                          return Json::array({own});
                        }};
  assert(cluster.leads());
  Trainer trainer(settings, cluster);
  check_recipe(trainer.recipe());
  check_plan(trainer.plan());

  int reports = 0;
  int64_t step = 0;
  Json at_start;
  const Observer observer{.progress = [&](std::string_view, int64_t, int64_t) { ++reports; },
                          .warn = [](const std::string& message) { assert(!message.empty()); },
                          .on_start = [&](const Json& summary) { at_start = summary; },
                          .on_metrics = [&](const Json& line) { step = line.at("step"); },
                          .should_stop = [&] { return step > 0; }};
  TrainingData data{.rows = TokenRows::copy_of(rows, trainer.recipe().target.vocabulary),
                    .eval_prompts = TokenLists{{1, 2, 3}},
                    .replies = ReplySettings{.max_new_tokens = 8}};
  assert(data.rows.size() == std::ssize(rows) && data.rows.read(1).tokens == rows[1].tokens);
  const Json summary = trainer.run(std::move(data), observer);
  assert(at_start.at("resumed_from") == 0 && summary.at("finished") == false && reports > 0 && gathers > 0);
  trainer.release();
}

/// One row in Arrow's form, which the engine reads in place.
void check_rows_in_place(const Row& row) {
  const std::vector<int64_t> offsets{0, std::ssize(row.tokens)};
  const RowChunk chunk{.name = "rows",
                       .ids = Integers::of(row.tokens),
                       .id_offsets = Integers::of(offsets),
                       .mask = Integers::of(row.trained),
                       .mask_offsets = Integers::of(offsets)};
  const TokenRows rows({chunk}, 32);
  assert(rows.length(0) == offsets[1] && rows.read(0).trained == row.trained);
}

}  // namespace

int main(int /*count*/, char** arguments) {
  const TrainSettings settings = TrainSettings::from_json(read_json(arguments[1]));
  const std::vector<Row> rows = read_rows(arguments[2]);
  check_rows_in_place(rows[0]);
  check_settings(every_setting(settings.target));
  stop_early(every_setting(settings.target), rows);

  Trainer trainer(settings);
  const Json summary = trainer.run({.rows = TokenRows::copy_of(rows, trainer.recipe().target.vocabulary, arguments[2]),
                                    .replies = {.max_new_tokens = 32}});
  assert(summary.at("finished") == true && summary.at("steps") == *settings.steps);
}
