#include "train/config/settings.h"

#include <algorithm>
#include <iomanip>

#include "drafter/config.h"

namespace blockdraft {
namespace {

enum Resume : bool { kMayChange, kFixed };

struct Limits {
  double least = 0;
  double most = 1 << 24;
  std::vector<std::string> choices;
};

Limits one_of(std::vector<std::string> choices) { return {.choices = std::move(choices)}; }

struct About {
  std::string group;  // empty for a setting that other commands share, and describe
  std::string name;
  Resume on_resume;
  std::string help;
  Limits limits;
};

template <class Settings, class Visit>
void for_each_setting(Settings& all, Visit visit) {
  std::string group;
  const auto setting = [&](const char* name, auto& value, Resume on_resume, const char* help = "", Limits limits = {}) {
    visit(About{group, name, on_resume, help, std::move(limits)}, value);
  };
  setting("target", all.target, kMayChange);  // its content is compared instead
  setting("out", all.out, kMayChange);
  setting("device", all.device, kMayChange);
  setting("precision", all.precision, kFixed);
  setting("kernels", all.kernels, kMayChange);
  setting("seed", all.seed, kFixed, "", {0, 0x1p63});
  setting("cache_dir", all.cache_dir, kMayChange);

  group = "Drafter";
  setting("arch", all.arch, kFixed, "The kind of drafter. Default: that of --init, else dflash.",
          one_of({"dflash", "dflash2", "dspark"}));
  setting("init", all.init, kMayChange, "A drafter to start from: a Hub id or a folder.");
  setting("layers", all.layers, kFixed, "Default: 5.", {1, 64});
  setting("block_size", all.block_size, kFixed,
          "The anchor and the tokens drafted after it; dspark drafts one more. Default: 16.",
          {kMinBlockSize, kMaxBlockSize});
  setting("window", all.window, kFixed,
          "How far back sliding layers see; 0 for no sliding layers. Default: 2048 for a hybrid target, else 0.");
  setting("full_layers", all.full_layers, kFixed, "Layers with no window, as 0,4 or none. Default: the last.");
  setting("causal", all.causal, kFixed, "Layers that are causal within a block. Default: none.",
          one_of({"none", "sliding", "all"}));
  setting("taps", all.taps, kFixed,
          "The target's layers whose outputs are read, from 0, as 1,9,17. Default: one for each layer, evenly spread.");
  setting("mask_token_id", all.mask_token_id, kFixed, "Default: a token that the target's text never holds.");
  setting("mlp_width", all.mlp_width, kFixed, "Default: the target's.", {1});

  group = "Training";
  setting("steps", all.steps, kFixed, "Optimizer steps. Default: as many as --epochs takes.", {1, 1e9});
  setting("epochs", all.epochs, kFixed, "Passes over the data, unless --steps is given.", {1e-6});
  setting("batch_tokens", all.batch_tokens, kFixed, "Packed tokens in a micro-batch. Longer rows are cut.",
          {2, 1 << 20});
  setting("anchors", all.anchors, kFixed, "Blocks in a micro-batch. Default: one for every 8 tokens.", {1, 1 << 20});
  setting("accumulate", all.accumulate, kFixed,
          "Micro-batches in a step, over all workers. Default: 8 for a hidden size of 4096 or more, else 1.",
          {1, 1 << 16});
  setting("loss", all.loss, kFixed,
          "ce, kl, tv or lk, or a mix such as ce:0.1,tv:0.9. All but ce learn from the target's distribution.");
  setting("weighting", all.weighting, kFixed,
          "How a block's positions are weighted. Default: dpace, or decay if --gamma is given.",
          one_of({"decay", "dpace"}));
  setting("gamma", all.gamma, kFixed,
          "Under decay, position k weighs exp(-(k - 1) / gamma); 0 weighs all alike. Default: 7 for a block of 16.");
  setting("optimizer", all.optimizer, kFixed, "The update rule.", one_of({"adamw", "muon"}));
  setting("lr", all.lr, kFixed, "The peak learning rate, which then falls along a cosine.");
  setting("warmup", all.warmup, kFixed, "The share of the steps over which the learning rate rises.", {0, 1});
  setting("weight_decay", all.weight_decay, kFixed, "Decoupled weight decay.");
  setting("clip", all.clip, kFixed, "The largest norm of a step's gradient; 0 for no limit.");

  group = "Evaluation and saving";
  setting("held_out", all.held_out, kFixed, "The share of the prompts that is never trained on.", {0, 0.9});
  setting("eval_prompts", all.eval_prompts, kFixed, "The most prompts to hold out and evaluate on.", {1, 1 << 16});
  setting("eval_tokens", all.eval_tokens, kMayChange,
          "The most reply tokens to evaluate on. Default: 4096 for --held-out on the CPU, else no limit.", {16, 1e9});
  setting("eval_every", all.eval_every, kMayChange,
          "Steps between evaluations; 0 for the first and last alone. Default: a quarter of the run, at most 1000.",
          {0, 1e9});
  setting("save_every", all.save_every, kMayChange,
          "Steps between checkpoints; 0 for the last alone. Default: a quarter of the run, at most 500.", {0, 1e9});
  setting("keep_checkpoints", all.keep_checkpoints, kMayChange, "How many of the latest are kept.", {1});

  group = "Workers";
  setting("target_devices", all.target_devices, kMayChange,
          "One target worker for each entry, as cuda:0,cuda:1. Default: planned over all GPUs.");
  setting("drafter_devices", all.drafter_devices, kMayChange, "One drafter worker for each entry. Default: planned.");
  setting("sync_every", all.sync_every, kFixed,
          "Above 1, drafter workers train apart and average their weights after this many steps.", {1});
  setting("chunk_anchors", all.chunk_anchors, kMayChange, "Blocks whose activations exist at once. Default: planned.",
          {1});
  setting("head_rows", all.head_rows, kMayChange,
          "The most rows of logits that exist at once, in whole blocks. Default: planned.", {1});
  setting("cache_features", all.cache_features, kMayChange, "Where to keep the target's taps for later epochs.",
          one_of({"none", "memory", "disk"}));
  setting("graphs", all.graphs, kMayChange, "Replay CUDA graphs. The numbers are the same without.");
  setting("deterministic", all.deterministic, kMayChange, "Every run is repeatable bit for bit, with or without this.");
  setting("host_staging", all.host_staging, kMayChange,
          "Send taps through pinned host memory even where GPUs have peer access.");
  setting("stall_timeout", all.stall_timeout, kMayChange, "Seconds without progress after which the run stops.", {0.1});
}

// Each of the following has one overload for each type of setting.

template <class T>
void read(const Json& given, T& value) {
  if constexpr (std::is_same_v<T, int64_t>) {
    if (!given.is_number_integer()) throw std::invalid_argument("not whole");
  }
  value = given.get<T>();
}

template <class T>
void read(const Json& given, std::vector<T>& values) {
  Json entries = given.is_array() ? given : Json::array({given});
  if (given.is_string()) {
    entries.clear();
    std::string text = given;
    std::ranges::replace(text, ',', ' ');
    std::istringstream words(text == "none" ? "" : text);
    for (std::string word; words >> word;)
      entries.push_back(std::is_same_v<T, int64_t> ? Json::parse(word) : Json(word));
  }
  for (const Json& entry : entries) read(entry, values.emplace_back());
}

template <class T>
void read(const Json& given, std::optional<T>& value) {
  read(given, value.emplace());
}

template <class T>
Json written(const T& value) {
  return value;
}

template <class T>
Json written(const std::optional<T>& value) {
  return value ? Json(*value) : Json();
}

template <class T>
std::string type_name(const T& /*value*/) {
  if constexpr (std::is_same_v<T, bool>) return "bool";
  if constexpr (std::is_same_v<T, int64_t>) return "int";
  return std::is_same_v<T, double> ? "float" : "str";
}

template <class T>
std::string type_name(const std::optional<T>& /*value*/) {
  return type_name(T{});
}

void check(const About& about, const Json& value) {
  const auto& [least, most, choices] = about.limits;
  if (value.is_array()) {
    for (const Json& entry : value) check(about, entry);
  } else if (value.is_number()) {
    const auto number = value.get<double>();
    require(number >= least && number <= most, flag_of(about.name), " must be from ", std::setprecision(10), least,
            " to ", most, ", not ", number, ".");
  } else if (value.is_string() && !choices.empty()) {
    require(std::ranges::count(choices, value.get<std::string>()) > 0, flag_of(about.name), " must be one of ",
            join(choices), ", not ", value.dump(), ".");
  }
}

}  // namespace

std::string flag_of(std::string setting) {
  std::ranges::replace(setting, '_', '-');
  return "--" + setting;
}

TrainSettings TrainSettings::from_json(const Json& values) {
  TrainSettings settings;
  Json unknown = values;
  for_each_setting(settings, [&](const About& about, auto& value) {
    if (unknown.erase(about.name) == 0 || values[about.name].is_null()) return;
    try {
      read(values[about.name], value);
    } catch (const std::exception&) {
      refuse(flag_of(about.name), " cannot be ", values[about.name], ".");
    }
  });
  if (!unknown.empty()) refuse("There is no setting \"", unknown.begin().key(), "\".");
  return settings;
}

Json TrainSettings::to_json() const {
  Json values;
  for_each_setting(*this, [&](const About& about, const auto& value) { values[about.name] = written(value); });
  return values;
}

Json TrainSettings::identity() const {
  Json values;
  for_each_setting(*this, [&](const About& about, const auto& value) {
    if (about.on_resume == kFixed) values[about.name] = written(value);
  });
  return values;
}

void TrainSettings::validate() const {
  for_each_setting(*this, [](const About& about, const auto& value) { check(about, written(value)); });
}

Json TrainSettings::schema() {
  Json entries;
  const TrainSettings defaults;
  for_each_setting(defaults, [&](const About& about, const auto& value) {
    if (about.group.empty()) return;
    const auto& choices = about.limits.choices;
    entries.push_back({{"name", about.name},
                       {"type", type_name(value)},
                       {"default", written(value)},
                       {"group", about.group},
                       {"help", choices.empty() ? about.help : concat(join(choices, " | "), ". ", about.help)}});
  });
  return entries;
}

}  // namespace blockdraft
