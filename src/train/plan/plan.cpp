#include "train/plan/plan.h"

#include <numeric>

#include "base/units.h"
#include "drafter/cost.h"
#include "ops/gemm/gemm.h"
#include "target/cost.h"
#include "train/optim/muon.h"

namespace blockdraft {
namespace {

using Devices = std::vector<at::Device>;

constexpr int64_t kMiB = 1 << 20;
constexpr int64_t kDriverBytes = 1024 * kMiB;   // kernels and graphs, which no allocator counts
constexpr int64_t kWorkspaceBytes = 96 * kMiB;  // of the libraries, for each worker on a GPU
constexpr int64_t kMostChunkSlots = 8192;       // larger products are no faster
constexpr int64_t kLeastChunkSlots = 1024;
constexpr int64_t kLogitBytesPerChunkSlot = 460 << 10;  // lets Qwen3.6's 512 blocks of 16 through the head at once
constexpr int64_t kLogitBytesOnCpu = 128 * kMiB;
constexpr double kShareOfCeiling = 0.85;
constexpr double kFp8SpeedUp = 1.6;

struct Placement {
  Devices targets;
  Devices drafters;
};

/// The largest size, at most `limit`, of equal pieces.
int64_t even_piece(int64_t total, int64_t limit) {
  return ceil_div(total, ceil_div(total, std::max<int64_t>(limit, 1)));
}

class Planner {
 public:
  Planner(const Recipe& recipe, const Machine& machine, int64_t processes)
      : recipe_(recipe), settings_(recipe.settings), machine_(machine), processes_(processes) {}

  /// If nothing fits, the first placement at its leanest.
  Plan best() const {
    std::vector<Plan> plans;
    for (const Placement& placement : placements()) plans.push_back(with_largest_chunks(placement));
    if (plans.front().fits()) return plans.front();
    return std::ranges::min(plans, {}, [](const Plan& plan) { return plan.fits() ? plan.step_seconds : INFINITY; });
  }

 private:
  std::vector<Placement> placements() const {
    if (settings_.device || settings_.target_devices || settings_.drafter_devices) return {named_placement()};
    const Devices all = all_gpus();
    if (all.empty()) return {{{at::kCPU}, {at::kCPU}}};
    if (processes_ > 1) return {{{all[0]}, {all[0]}}};
    const auto drafters = std::min(recipe_.accumulate(), std::ssize(all));  // any more would only wait
    std::vector<Placement> placements{{all, {all.end() - drafters, all.end()}}};
    for (auto split = std::max(all.begin() + 1, all.end() - drafters); split < all.end(); ++split) {
      placements.push_back({{all.begin(), split}, {split, all.end()}});
    }
    return placements;
  }

  Placement named_placement() const {
    const auto named = [&](const char* setting, const TrainSettings::List<std::string>& names) {
      require(!names || !names->empty(), flag_of(setting), " names no device.");
      Devices devices;
      if (names)
        std::ranges::transform(*names, std::back_inserter(devices), std::bind_front(&Machine::find, &machine_));
      if (!names && settings_.device) devices = {machine_.find(*settings_.device)};
      return devices;
    };
    Placement placement{named("target_devices", settings_.target_devices),
                        named("drafter_devices", settings_.drafter_devices)};
    if (placement.targets.empty()) placement.targets = beside(placement.drafters);
    if (placement.drafters.empty()) placement.drafters = beside(placement.targets);
    require(processes_ == 1 || placement.drafters.size() == 1,
            "Under torchrun each process has one drafter worker, so --drafter-devices must name one device.");
    return placement;
  }

  /// The GPUs that `taken` leaves, or else its own first device.
  Devices beside(const Devices& taken) const {
    Devices left = taken[0].is_cpu() || processes_ > 1 ? Devices() : all_gpus();
    std::erase_if(left, [&](at::Device device) { return std::ranges::count(taken, device) > 0; });
    return left.empty() ? Devices{taken[0]} : left;
  }

  /// Less any that has under half the free memory of another: someone else is probably using it.
  Devices all_gpus() const {
    Devices all;
    while (std::ssize(all) < machine_.gpus()) all.emplace_back(at::kCUDA, all.size());
    int64_t most = 0;
    for (const at::Device device : all) most = std::max(most, machine_.card(device).free_bytes);
    std::erase_if(all, [&](at::Device device) { return machine_.card(device).free_bytes < most / 2; });
    return all;
  }

  Plan with_largest_chunks(const Placement& placement) const {
    Plan plan = with_chunks(placement, kMostChunkSlots);
    for (int64_t slots = kMostChunkSlots / 2; !plan.fits() && slots >= kLeastChunkSlots; slots /= 2) {
      plan = with_chunks(placement, slots);
    }
    return plan;
  }

  Plan with_chunks(const Placement& placement, int64_t chunk_slots) const {
    const DrafterConfig& drafter = recipe_.drafter;
    Plan plan{.target_devices = placement.targets, .drafter_devices = placement.drafters};
    plan.precision = ops::parse_precision(settings_.precision.value_or(""), placement.drafters[0]);
    plan.chunk_anchors =
        std::min(recipe_.anchors(),
                 settings_.chunk_anchors.value_or(even_piece(recipe_.anchors(), chunk_slots / drafter.block_size)));
    const int64_t logit_bytes =
        placement.drafters[0].is_cpu() ? kLogitBytesOnCpu : chunk_slots * kLogitBytesPerChunkSlot;
    const int64_t most_blocks =
        drafter.blocks_in(logit_bytes / (drafter.vocabulary * ops::element_bytes(plan.precision)));
    int64_t blocks =
        settings_.head_rows ? drafter.blocks_in(*settings_.head_rows) : even_piece(plan.chunk_anchors, most_blocks);
    const int64_t grain = ops::kRowGrain / std::gcd(ops::kRowGrain, drafter.drafts());
    if (grain < blocks && blocks < plan.chunk_anchors) blocks -= blocks % grain;
    plan.head_rows = blocks * drafter.drafts();
    // Each target worker holds two while it runs, and each drafter worker should find one more waiting.
    plan.slots = ceil_div(2 * std::ssize(placement.targets), std::ssize(placement.drafters)) + 1;

    for (const at::Device device : placement.targets) ++entry_for(plan, device).targets;
    for (const at::Device device : placement.drafters) ++entry_for(plan, device).drafters;
    for (DevicePlan& device : plan.devices) device.peak_bytes = peak_bytes(plan, device);
    plan.step_seconds = step_seconds(plan);
    return plan;
  }

  DevicePlan& entry_for(Plan& plan, at::Device device) const {
    const auto known = std::ranges::find(plan.devices, device, &DevicePlan::device);
    return known != plan.devices.end() ? *known : plan.devices.emplace_back(device, machine_.card(device));
  }

  int64_t shards(const Plan& plan) const {
    return settings_.sync_every > 1 ? 1 : processes_ * std::ssize(plan.drafter_devices);
  }

  int64_t peak_bytes(const Plan& plan, const DevicePlan& device) const {
    const int64_t tokens = settings_.batch_tokens;
    const int64_t element = ops::element_bytes(plan.precision);
    const int64_t features = tokens * recipe_.readout_width() * element;
    const int64_t workspace = device.device.is_cpu() ? 0 : kWorkspaceBytes;

    const bool stays_in_fp8 = recipe_.target.stored_in_fp8 && device.card.has_fp8 && element == 2;
    const ops::Precision held = stays_in_fp8 ? ops::Precision::kFp8 : plan.precision;
    const TargetCost target = target_cost(recipe_.target, held, recipe_.target_depth(), tokens);
    const bool sends_far = plan.devices.size() > 1 || settings_.host_staging;
    const int64_t target_worker = target.activation_bytes + (sends_far ? 2 : 1) * features + workspace;

    const DrafterCost drafter =
        drafter_cost(recipe_.drafter, element, {tokens, recipe_.anchors(), plan.chunk_anchors, plan.head_rows});
    const int64_t state =
        drafter.parameters * (element + 4) + drafter.parameters * kStateBytesPerParameter / shards(plan);
    // In FP8 the head is held again, once in each orientation, and its logits have a quantised copy.
    const int64_t fp8_head = (2 * recipe_.drafter.hidden + plan.head_rows) * recipe_.drafter.vocabulary;
    const int64_t teacher_rows = std::min(plan.head_rows, tokens) + 3 * recipe_.drafter.drafts();
    const int64_t teacher_logits = teacher_rows * recipe_.drafter.vocabulary * element;
    const bool head_in_fp8 = plan.precision == ops::Precision::kFp8 && !recipe_.drafter.has_own_head();
    const int64_t head = recipe_.loss.needs_teacher() ? teacher_logits : head_in_fp8 ? fp8_head : 0;
    const int64_t muon = settings_.optimizer == "muon" ? muon_scratch_bytes(recipe_.drafter, element) : 0;
    const int64_t drafter_worker =
        state + drafter.activation_bytes + head + muon + (plan.slots + 1) * features + workspace;

    // Workers on one device share the frozen weights. The whole target writes the held-out replies, before the rest.
    const int64_t training = (device.targets > 0 ? target.layer_bytes : 0) + device.targets * target_worker +
                             device.drafters * drafter_worker;
    const int64_t replying =
        device.device != plan.target_devices[0]
            ? 0
            : target_cost(recipe_.target, held, recipe_.target.layers, tokens).layer_bytes + target_worker;
    return target.vocabulary_bytes + std::max(training, replying);
  }

  /// A step lasts until the busiest drafter is done, and until the targets have filled the time that is left to them.
  double step_seconds(const Plan& plan) const {
    const auto seconds = [&](const Flops& flops, const Card& card) {
      const double speed_up = plan.precision == ops::Precision::kFp8 ? kFp8SpeedUp : 1;
      return (flops.products / speed_up + flops.mixing) / (card.flops * kShareOfCeiling);
    };
    const int64_t drafters = processes_ * std::ssize(plan.drafter_devices);
    const auto micro_batches = static_cast<double>(recipe_.accumulate());
    const double update_flops = settings_.optimizer == "muon" ? muon_flops(recipe_.drafter, shards(plan)) : 0;  // bf16
    double slowest_drafter = 0;
    double target_work = micro_batches / static_cast<double>(processes_);  // in micro-batches
    double target_rate = 0;
    for (const DevicePlan& device : plan.devices) {
      const double lessons = static_cast<double>(device.drafters) * seconds(drafter_flops(recipe_), device.card);
      const double updates =
          static_cast<double>(device.drafters) * update_flops / (device.card.flops * kShareOfCeiling);
      slowest_drafter =
          std::max(slowest_drafter, lessons * static_cast<double>(ceil_div(recipe_.accumulate(), drafters)) + updates);
      if (device.targets == 0) continue;
      const double rate = 1 / seconds(target_flops(recipe_), device.card);
      target_work += (lessons * micro_batches / static_cast<double>(drafters) + updates) * rate;
      target_rate += rate;
    }
    return std::max(slowest_drafter, target_work / target_rate);
  }

  const Recipe& recipe_;
  const TrainSettings& settings_;
  const Machine& machine_;
  int64_t processes_;
};

std::vector<std::string> remedies(const Recipe& recipe, const Machine& machine, int64_t processes, const Plan& failed) {
  std::vector<std::string> found;
  const auto consider = [&](const std::string& remedy, const Recipe& changed) {
    const bool fits = Planner(changed, machine, processes).best().fits();
    if (fits) found.push_back(remedy);
    return fits;
  };
  if (Recipe changed = recipe; failed.precision == ops::Precision::kFp32) {
    changed.settings.precision = "bf16";
    consider("--precision bf16", changed);
  } else if (failed.precision == ops::Precision::kBf16 && failed.devices[0].card.has_fp8) {
    changed.settings.precision = "fp8";
    consider("--precision fp8", changed);
  }
  for (Recipe changed = recipe; changed.settings.batch_tokens >= 1024;) {
    changed.settings.batch_tokens /= 2;
    changed.settings.anchors = ceil_div(changed.anchors(), 2);
    if (consider(concat("--batch-tokens ", changed.settings.batch_tokens, " --anchors ", changed.anchors()), changed))
      break;
  }
  for (Recipe changed = recipe; changed.drafter.layers.size() > 1 && !recipe.settings.init;) {
    changed.drafter.layers.pop_back();
    if (consider(concat("--layers ", changed.drafter.layers.size()), changed)) break;
  }
  Recipe unpinned = recipe;
  unpinned.settings.device.reset();
  unpinned.settings.target_devices.reset();
  unpinned.settings.drafter_devices.reset();
  unpinned.settings.chunk_anchors.reset();
  unpinned.settings.head_rows.reset();
  consider("no flags for devices and chunk sizes", unpinned);
  return found;
}

}  // namespace

bool DevicePlan::fits() const { return peak_bytes + (device.is_cpu() ? 0 : kDriverBytes) <= card.free_bytes; }

void Plan::require_fit() const {
  const auto full = std::ranges::find_if_not(devices, &DevicePlan::fits);
  if (full == devices.end()) return;
  refuse("The run does not fit: it needs ", gibibytes(full->peak_bytes), " on ", full->device, " (", full->card.name,
         "), which has ", gibibytes(full->card.free_bytes), " free. ",
         remedies.empty() ? "It needs more or larger GPUs: try `blockdraft plan --gpus 2xH200`"
                          : "It would fit with " + join(remedies, ", or with "),
         ".");
}

Json Plan::to_json() const {
  Json entries;
  for (const DevicePlan& device : devices) {
    entries.push_back({{"device", device.device.str()},
                       {"card", device.card.name},
                       {"targets", device.targets},
                       {"drafters", device.drafters},
                       {"peak_gib", in_gib(device.peak_bytes)},
                       {"free_gib", in_gib(device.card.free_bytes)},
                       {"fits", device.fits()}});
  }
  return {{"fits", fits()},
          {"devices", entries},
          {"precision", ops::name_of(precision)},
          {"chunk_anchors", chunk_anchors},
          {"head_rows", head_rows},
          {"step_seconds", step_seconds},
          {"warnings", warnings},
          {"remedies", remedies}};
}

Plan make_plan(const Recipe& recipe, const Machine& machine, int64_t processes) {
  Plan plan = Planner(recipe, machine, processes).best();
  for (const DevicePlan& each : plan.devices) {
    require(plan.precision != ops::Precision::kFp8 || each.device.is_cpu() || each.card.has_fp8, "The ", each.card.name,
            " has no FP8. Use --precision bf16.");
    if (plan.precision != ops::Precision::kFp32 && !each.card.has_bf16) {
      plan.warnings.push_back(concat("This processor has no bf16 instructions, so --precision ",
                                     ops::name_of(plan.precision), " is several times slower than fp32."));
    }
  }
  if (!plan.fits()) plan.remedies = remedies(recipe, machine, processes, plan);
  const int64_t drafters = processes * std::ssize(plan.drafter_devices);
  require(recipe.settings.sync_every == 1 || recipe.accumulate() >= drafters, "With --sync-every each of the ",
          drafters, " drafter workers needs a micro-batch of its own in each step. Use --accumulate ", drafters, ".");
  const auto devices = std::ssize(plan.devices);
  if (!recipe.settings.drafter_devices && !recipe.settings.target_devices && recipe.accumulate() < devices) {
    plan.warnings.push_back(concat("--accumulate ", recipe.accumulate(), " has too little work for ", devices,
                                   " GPUs, which will partly idle. Use --accumulate ", devices, "."));
  } else if (const int64_t even = round_up(recipe.accumulate(), drafters); even != recipe.accumulate()) {
    plan.warnings.push_back(concat("--accumulate ", recipe.accumulate(), " leaves the ", drafters,
                                   " drafter workers idle for ",
                                   percent(1 - static_cast<double>(recipe.accumulate()) / static_cast<double>(even)),
                                   " of each step. Use --accumulate ", even, "."));
  }
  return plan;
}

Flops target_flops(const Recipe& recipe) {
  const TargetCost cost =
      target_cost(recipe.target, ops::Precision::kBf16, recipe.target_depth(), recipe.settings.batch_tokens);
  return {cost.gemm_flops, cost.mixing_flops};
}

Flops drafter_flops(const Recipe& recipe) {
  const DrafterCost cost = drafter_cost(recipe.drafter, 2, {recipe.settings.batch_tokens, recipe.anchors()});
  const int64_t taught_tokens = recipe.loss.needs_teacher() ? recipe.settings.batch_tokens : 0;
  const auto teacher = static_cast<double>(2 * taught_tokens * recipe.drafter.vocabulary * recipe.drafter.hidden);
  return {cost.gemm_flops + teacher, cost.attention_flops};
}

}  // namespace blockdraft
