#include "train/plan/plan.h"

#include <numeric>

#include "base/units.h"
#include "ops/gemm/gemm.h"
#include "train/plan/placement.h"
#include "train/plan/stages.h"

namespace blockdraft {
namespace {

constexpr int64_t kMiB = 1 << 20;
constexpr int64_t kDriverBytes = 1024 * kMiB;  // kernels and graphs, which no allocator counts
constexpr int64_t kMostChunkSlots = 8192;      // larger GEMMs are no faster
constexpr int64_t kLeastChunkSlots = 1024;
constexpr int64_t kLogitBytesPerChunkSlot = 460 << 10;  // lets Qwen3.6's 512 blocks of 16 through the head at once
constexpr double kWorryingExchangeShare = 0.2;
constexpr int64_t kLogitBytesOnCpu = 128 * kMiB;

/// The largest size, at most `limit`, that cuts `total` into equal chunks.
int64_t even_chunk(int64_t total, int64_t limit) {
  return ceil_div(total, ceil_div(total, std::max<int64_t>(limit, 1)));
}

/// Sets the chunk sizes that the settings leave open, so that about `chunk_slots` slots have activations at once.
void size_chunks(const PlanInputs& inputs, int64_t chunk_slots, Plan& plan) {
  const TrainSettings& settings = inputs.settings;
  const DrafterConfig& drafter = inputs.config.drafter;
  const int64_t anchors = inputs.config.anchors;
  plan.chunk_anchors =
      std::min(anchors, settings.chunk_anchors.value_or(even_chunk(anchors, chunk_slots / drafter.block_size)));
  const int64_t logit_bytes =
      plan.drafter_devices[0].is_cpu() ? kLogitBytesOnCpu : chunk_slots * kLogitBytesPerChunkSlot;
  const int64_t most_blocks =
      drafter.blocks_in(logit_bytes / (drafter.vocabulary * ops::element_bytes(plan.precision)));
  int64_t blocks =
      settings.head_rows ? drafter.blocks_in(*settings.head_rows) : even_chunk(plan.chunk_anchors, most_blocks);
  const int64_t grain = ops::kRowGrain / std::gcd(ops::kRowGrain, drafter.drafts());
  if (grain < blocks && blocks < plan.chunk_anchors) blocks -= blocks % grain;
  plan.head_rows = blocks * drafter.drafts();
}

Plan plan_with(const PlanInputs& inputs, const Placement& placement, int64_t chunk_slots) {
  const TrainSettings& settings = inputs.settings;
  Plan plan{.target_devices = placement.targets, .drafter_devices = placement.drafters};
  for (const Devices& stages : placement.cut_targets) {
    const int64_t workers = ceil_div(std::ssize(stages), placement.stages_per_worker);
    plan.cut_targets.push_back({.devices = stages, .workers = workers});
    plan.target_devices.insert(plan.target_devices.end(), workers, stages[0]);
  }
  plan.precision = ops::parse_precision(settings.precision.value_or(""), placement.drafters[0]);
  plan.target_precision = settings.target_precision ? ops::parse_precision(*settings.target_precision,
                                                                           plan.target_devices[0], "--target-precision")
                                                    : plan.precision;
  size_chunks(inputs, chunk_slots, plan);
  estimate_muon(inputs, plan);
  // A worker with a whole target holds two while it runs, and one of a cut target one. Each drafter worker should find
  // one more waiting.
  const auto workers = std::ssize(plan.target_devices);
  const int64_t held = workers + std::ssize(placement.targets) + std::ssize(placement.cut_targets);
  plan.slots = plan.feature_buffers = ceil_div(held, std::ssize(placement.drafters)) + 1;
  // Long ones are large, so a target waits for the drafter on its own device, which keeps that busy meanwhile.
  const int64_t for_drafter = plan.target_devices == placement.drafters ? 0 : 1;
  if (inputs.config.long_row > 0) plan.long_buffers = ceil_div(workers, std::ssize(placement.drafters)) + for_drafter;

  const auto entry_for = [&](at::Device device) -> DevicePlan& {
    const auto known = std::ranges::find(plan.devices, device, &DevicePlan::device);
    return known != plan.devices.end() ? *known : plan.devices.emplace_back(device, inputs.machine.card(device));
  };
  for (const at::Device device : placement.targets) ++entry_for(device).targets;
  for (const Devices& stages : placement.cut_targets) {
    for (const at::Device device : stages) ++entry_for(device).stages;
  }
  for (const at::Device device : placement.drafters) ++entry_for(device).drafters;
  assign_layers(inputs, plan);
  for (DevicePlan& device : plan.devices) device.peak_bytes = estimate_bytes(inputs, plan, device).peak();
  plan.step_seconds = estimate_step_seconds(inputs, plan, estimate_exchange_seconds(inputs, plan));
  return plan;
}

Plan with_largest_chunks_that_fit(const PlanInputs& inputs, const Placement& placement) {
  Plan plan = plan_with(inputs, placement, kMostChunkSlots);
  for (int64_t slots = kMostChunkSlots / 2; !plan.fits() && slots >= kLeastChunkSlots; slots /= 2) {
    plan = plan_with(inputs, placement, slots);
  }
  return plan;
}

const DevicePlan& fullest_device(const Plan& plan) {
  return *std::ranges::max_element(plan.devices, {}, &DevicePlan::share_of_memory);
}

/// Much quicker than `best_plan`, since only the smallest chunks are tried.
bool any_fits(const PlanInputs& inputs, bool may_cut = true) {
  const auto fits = [&](const Placement& placement) { return plan_with(inputs, placement, kLeastChunkSlots).fits(); };
  return std::ranges::any_of(candidate_placements(inputs), fits) ||
         (may_cut && std::ranges::any_of(placements_with_cuts(inputs), fits));
}

/// If nothing fits, this is the plan that comes closest.
Plan best_plan(const PlanInputs& inputs) {
  std::vector<Plan> plans;
  for (const Placement& placement : candidate_placements(inputs)) {
    plans.push_back(with_largest_chunks_that_fit(inputs, placement));
    if (plans.front().fits()) return plans.front();
  }
  if (std::ranges::none_of(plans, &Plan::fits)) {
    for (const Placement& placement : placements_with_cuts(inputs)) {
      plans.push_back(with_largest_chunks_that_fit(inputs, placement));
    }
  }
  return std::ranges::min(plans, {}, [](const Plan& plan) {
    return std::pair(!plan.fits(), plan.fits() ? plan.step_seconds : fullest_device(plan).share_of_memory());
  });
}

std::vector<std::string> remedies(const PlanInputs& inputs, const Plan& failed) {
  std::vector<std::string> found;
  const auto consider = [&](const std::string& remedy, const PlanInputs& changed) {
    const bool fits = any_fits(changed);
    if (fits) found.push_back(remedy);
    return fits;
  };
  const auto consider_narrower = [&](const char* name, auto setting, ops::Precision precision) {
    if (precision == ops::Precision::kFp8 || (precision == ops::Precision::kBf16 && !failed.devices[0].card.has_fp8))
      return;
    PlanInputs changed = inputs;
    changed.settings.*setting = precision == ops::Precision::kFp32 ? "bf16" : "fp8";
    consider(concat(flag_of(name), " ", *(changed.settings.*setting)), changed);
  };
  consider_narrower("precision", &TrainSettings::precision, failed.precision);
  if (inputs.settings.target_precision) {
    consider_narrower("target_precision", &TrainSettings::target_precision, failed.target_precision);
  }
  for (PlanInputs changed = inputs; changed.config.batch_tokens >= 1024;) {
    RunConfig& config = changed.config;
    config.batch_tokens /= 2;
    config.anchors = ceil_div(config.anchors, 2);
    if (consider(concat("--batch-tokens ", config.batch_tokens, " --anchors ", config.anchors), changed)) break;
  }
  for (PlanInputs changed = inputs; changed.config.drafter.layers.size() > 1 && inputs.config.init.empty();) {
    changed.config.drafter.layers.pop_back();
    if (consider(concat("--layers ", changed.config.drafter.layers.size()), changed)) break;
  }
  PlanInputs unpinned = inputs;
  unpinned.settings.device.reset();
  unpinned.settings.target_devices.reset();
  unpinned.settings.drafter_devices.reset();
  unpinned.settings.chunk_anchors.reset();
  unpinned.settings.head_rows.reset();
  consider("no flags for devices and chunk sizes", unpinned);
  return found;
}

void check_precisions(Plan& plan) {
  for (const DevicePlan& device : plan.devices) {
    const auto check = [&](const char* flag, ops::Precision precision) {
      require(precision != ops::Precision::kFp8 || device.device.is_cpu() || device.card.has_fp8, "The ",
              device.card.name, " has no FP8. Use ", flag, " bf16.");
      if (precision == ops::Precision::kFp32 || device.card.has_bf16) return;
      plan.warnings.push_back(concat("This processor has no bf16 instructions, so ", flag, " ", ops::name_of(precision),
                                     " is several times slower than fp32."));
    };
    const bool differ = plan.target_precision != plan.precision;
    if (device.drafters > 0 || !differ) check("--precision", plan.precision);
    if (device.targets + device.stages > 0 && differ) check("--target-precision", plan.target_precision);
  }
}

void check_accumulate(const PlanInputs& inputs, Plan& plan) {
  const int64_t accumulate = inputs.config.accumulate;
  const int64_t drafters = inputs.processes * std::ssize(plan.drafter_devices);
  require(!inputs.config.optimizer.local_sgd() || accumulate >= drafters, "With --sync-every each of the ", drafters,
          " drafter workers needs a micro-batch of its own in each step. Use --accumulate ", drafters, ".");
  const auto devices = std::ssize(plan.devices);
  if (!inputs.settings.drafter_devices && !inputs.settings.target_devices && accumulate < devices &&
      plan.cut_targets.empty()) {
    plan.warnings.push_back(concat("--accumulate ", accumulate, " has too little work for ", devices,
                                   " GPUs, which will partly idle. Use --accumulate ", devices, "."));
  } else if (const int64_t even = round_up(accumulate, drafters); even != accumulate) {
    plan.warnings.push_back(concat("--accumulate ", accumulate, " leaves the ", drafters, " drafter workers idle for ",
                                   percent(1 - static_cast<double>(accumulate) / static_cast<double>(even)),
                                   " of each step. Use --accumulate ", even, "."));
  }
}

void check_exchange(const PlanInputs& inputs, Plan& plan) {
  const double share = 1 - estimate_step_seconds(inputs, plan, /*exchange_seconds=*/0) / plan.step_seconds;
  if (share < kWorryingExchangeShare) return;
  plan.warnings.push_back(
      concat("About ", percent(share),
             " of each step should go to exchanging gradients and weights. A larger --accumulate, or "
             "--sync-every, makes that rarer."));
}

}  // namespace

int64_t DevicePlan::needed_bytes() const { return peak_bytes + (device.is_cpu() ? 0 : kDriverBytes); }

bool DevicePlan::fits() const { return share_of_memory() <= 1; }

double DevicePlan::share_of_memory() const {
  return static_cast<double>(needed_bytes()) / static_cast<double>(card.free_bytes);
}

int64_t Plan::whole_targets() const {
  int64_t workers = std::ssize(target_devices);
  for (const CutTarget& target : cut_targets) workers -= target.workers;
  return workers;
}

void Plan::require_fit() const {
  if (fits()) return;
  const DevicePlan& full = fullest_device(*this);
  refuse("The run does not fit",
         cut_targets.empty() ? "" : concat(" with the target cut over ", cut_targets[0].devices.size(), " devices"),
         ": it needs ", gibibytes(full.needed_bytes()), " on ", full.device, " (", full.card.name, "), which has ",
         gibibytes(full.card.free_bytes), " free. ",
         remedies.empty() ? "It needs more or larger GPUs: try `blockdraft plan --gpus 2xH200`"
                          : "It would fit with " + join(remedies, ", or with "),
         ".");
}

Json Plan::to_json() const {
  Json entries;
  for (const DevicePlan& device : devices) {
    entries.push_back({{"device", device.device.str()},
                       {"card", device.card.name},
                       {"rates_measured", device.card.rates_measured},
                       {"targets", device.targets},
                       {"stages", device.stages},
                       {"drafters", device.drafters},
                       {"peak_gib", in_gib(device.peak_bytes)},
                       {"needed_gib", in_gib(device.needed_bytes())},
                       {"free_gib", in_gib(device.card.free_bytes)},
                       {"fits", device.fits()}});
  }
  // Before training, replies are written wherever a target is, and on any other device unless the target needs cutting.
  Json writers;
  for (const DevicePlan& device : devices) {
    if (device.targets > 0 || cut_targets.empty()) writers.push_back(device.device.str());
  }
  Json cuts = Json::array();
  for (const CutTarget& target : cut_targets) {
    std::vector<int64_t> layers;
    std::ranges::transform(target.layers, std::back_inserter(layers), &LayerRange::size);
    writers.push_back(name_of_stages(target.devices));
    cuts.push_back({{"devices", name_of_stages(target.devices)}, {"layers", layers}, {"workers", target.workers}});
  }
  return {{"fits", fits()},
          {"devices", entries},
          {"cut_targets", cuts},
          {"writers", writers},
          {"precision", ops::name_of(precision)},
          {"target_precision", ops::name_of(target_precision)},
          {"chunk_anchors", chunk_anchors},
          {"head_rows", head_rows},
          {"step_seconds", step_seconds},
          {"warnings", warnings},
          {"remedies", remedies}};
}

Plan make_plan(const PlanInputs& inputs) {
  Plan plan = best_plan(inputs);
  check_precisions(plan);
  if (!plan.fits()) plan.remedies = remedies(inputs, plan);
  check_accumulate(inputs, plan);
  if (plan.fits()) check_exchange(inputs, plan);
  return plan;
}

int64_t longest_row_that_fits(PlanInputs inputs, int64_t wanted) {
  RunConfig& config = inputs.config;
  if (wanted <= config.batch_tokens) return config.batch_tokens;
  config.long_row = 0;
  const bool may_cut = !any_fits(inputs, /*may_cut=*/false);  // a few long rows must not slow the whole run
  for (config.long_row = wanted; config.long_row > config.batch_tokens;
       config.long_row -= ceil_div(config.long_row, 8)) {
    if (any_fits(inputs, may_cut)) return config.long_row;
  }
  return config.batch_tokens;
}

void write_back(const Plan& plan, TrainSettings& settings) {
  settings.precision = ops::name_of(plan.precision);
  settings.target_precision = ops::name_of(plan.target_precision);
  settings.chunk_anchors = plan.chunk_anchors;
  settings.head_rows = plan.head_rows;
}

}  // namespace blockdraft
