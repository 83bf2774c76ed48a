#include "train/plan/estimates.h"

#include <numeric>

#include "base/arithmetic.h"
#include "drafter/cost.h"
#include "drafter/objective.h"
#include "generate/batch_size.h"
#include "kernels/loss/head_gemm.h"
#include "target/cost.h"
#include "train/optim/muon.h"
#include "train/plan/stages.h"

namespace blockdraft {
namespace {

constexpr int kBisections = 50;
constexpr double kShareOfCeiling = 0.85;
constexpr double kFp8SpeedUp = 1.75;

int64_t drafter_workers(const PlanInputs& inputs, const Plan& plan) {
  return inputs.processes * std::ssize(plan.drafter_devices);
}

/// Over how many workers the optimizer's state is divided.
int64_t shards(const PlanInputs& inputs, const Plan& plan) {
  return inputs.config.optimizer.local_sgd() ? 1 : drafter_workers(inputs, plan);
}

/// What the head takes besides the drafter's own logits.
int64_t head_bytes(const RunConfig& config, const Plan& plan) {
  const DrafterConfig& drafter = config.drafter;
  const int64_t teacher_rows =
      config.loss.needs_teacher() ? std::min(plan.head_rows, config.batch_tokens) + 3 * drafter.drafts() : 0;
  int64_t for_each_token = teacher_rows * ops::element_bytes(plan.precision);
  if (plan.precision == ops::Precision::kFp8 && suits_fp8_head(config.loss, *drafter.variant)) {
    // The head is held again. An exact backward pass needs its transpose too, and a quantised copy of the logits.
    for_each_token += drafter.hidden + (config.loss.head_samples > 0 ? 0 : drafter.hidden + plan.head_rows);
  }
  // Hopper's GEMM for a sampled head also summarises each tile of the logits.
  const int64_t tiles = config.loss.head_samples > 0 ? ceil_div(drafter.vocabulary, kernels::kWideTileColumns) : 0;
  return for_each_token * drafter.vocabulary + plan.head_rows * tiles * int64_t{sizeof(kernels::TileSummary)};
}

DrafterCost cost_of_pass(const RunConfig& config, const Plan& plan, int64_t tokens, int64_t anchors) {
  return drafter_cost(config.drafter, ops::element_bytes(plan.precision),
                      {tokens, anchors, plan.chunk_anchors, plan.head_rows, plan.precision == ops::Precision::kFp8});
}

/// Less its features and workspace.
int64_t drafter_worker_bytes(const PlanInputs& inputs, const Plan& plan) {
  const RunConfig& config = inputs.config;
  const int64_t element = ops::element_bytes(plan.precision);
  const DrafterCost cost = cost_of_pass(config, plan, config.batch_tokens, config.anchors);
  const int64_t weights_and_gradients = cost.parameters * (element + 4);
  const int64_t state = cost.parameters * kStateBytesPerParameter / shards(inputs, plan);
  return weights_and_gradients + state + cost.activation_bytes + head_bytes(config, plan) + plan.muon_scratch_bytes;
}

/// A long row's passes are no graphs, so they have activations of their own. They read its features where they arrive.
int64_t drafter_bytes_for_long_rows(const RunConfig& config, const Plan& plan) {
  if (config.long_row == 0) return 0;
  const BatchShape shape = config.long_shape();
  const int64_t element = ops::element_bytes(plan.precision);
  const DrafterCost cost = cost_of_pass(config, plan, shape.tokens, shape.anchors);
  const int64_t quantised = plan.precision == ops::Precision::kFp8 ? 1 : 0;  // a copy of the features, for `fc`
  const int64_t per_token =
      config.feature_width() * (plan.long_buffers * element + quantised) + 2 * config.drafter.hidden * element;
  return cost.activation_bytes + head_bytes(config, plan) + shape.tokens * per_token;
}

/// Drafter workers use the vocabulary of a target on their device, unless they compute in another dtype.
int64_t shared_vocabulary_bytes(const TargetInfo& target, const Plan& plan, const DevicePlan& device) {
  const auto begins_here = [&](const CutTarget& cut) { return cut.devices[0] == device.device; };
  const int64_t targets = std::min<int64_t>(device.targets, 1) + std::ranges::count_if(plan.cut_targets, begins_here);
  const int64_t of_target = vocabulary_bytes(target, plan.target_precision);
  const int64_t of_drafters = device.drafters > 0 ? vocabulary_bytes(target, plan.precision) : 0;
  return targets * of_target + (targets > 0 && of_target == of_drafters ? 0 : of_drafters);
}

int64_t parameters_of(const DrafterConfig& drafter) {
  const std::vector<int64_t> buckets = bucket_sizes(drafter);
  return std::reduce(buckets.begin(), buckets.end());
}

/// For one drafter worker: its micro-batches, and its part of the update.
double drafter_worker_seconds(const PlanInputs& inputs, const Plan& plan, const Card& card, double micro_batches) {
  return micro_batches * seconds_for(drafter_flops(inputs.config), plan.precision, card) +
         seconds_for({.gemm = plan.muon_flops}, ops::Precision::kBf16, card);
}

/// The time that a target takes of each device that it is on.
struct TargetLoad {
  struct OnDevice {
    double seconds = 0;          // for one micro-batch
    double drafter_seconds = 0;  // in each step
  };
  std::vector<OnDevice> devices;
  double most_per_second = INFINITY;  // as each worker of a cut target has one micro-batch at a time

  /// In a step of `seconds`.
  double micro_batches_in(double seconds) const {
    double most = seconds * most_per_second;
    for (const OnDevice& each : devices) {
      if (each.seconds > 0) most = std::min(most, std::max(seconds - each.drafter_seconds, 0.0) / each.seconds);
    }
    return most;
  }
};

std::vector<TargetLoad> target_loads(const PlanInputs& inputs, const Plan& plan) {
  std::vector<TargetLoad> loads;
  for (const DevicePlan& device : plan.devices) {
    if (device.targets == 0) continue;
    const double seconds = seconds_for(target_flops(inputs.config, inputs.source), plan.target_precision, device.card);
    loads.push_back({{{seconds, estimate_drafter_seconds(inputs, plan, device)}}});
  }
  for (const CutTarget& target : plan.cut_targets) {
    TargetLoad& load = loads.emplace_back();
    double pass_seconds = 0;
    for (int64_t index = 0; index < std::ssize(target.devices); ++index) {
      const StageEstimate stage(inputs, plan, target, index);
      const DevicePlan& device = *std::ranges::find(plan.devices, target.devices[index], &DevicePlan::device);
      const double seconds = stage.seconds(target.layers[index]);
      load.devices.push_back(
          {seconds * static_cast<double>(device.stages), estimate_drafter_seconds(inputs, plan, device)});
      pass_seconds += seconds + stage.transfer_seconds();
    }
    load.most_per_second = static_cast<double>(target.workers) / pass_seconds;
  }
  return loads;
}

}  // namespace

double seconds_for(const Flops& flops, ops::Precision precision, const Card& card) {
  const double speed_up = precision == ops::Precision::kFp8 ? kFp8SpeedUp : 1;
  return (flops.gemm / speed_up + flops.mixing) / (card.flops * kShareOfCeiling);
}

double seconds_to_read(double bytes, const Card& card) { return bytes / (card.bytes_per_second * kShareOfCeiling); }

int64_t estimate_disk_bytes(const RunConfig& config, int64_t drafter_workers) {
  const int64_t before_decay = config.optimizer.schedule == OptimizerConfig::kWarmupStableDecay ? 1 : 0;
  const int64_t checkpoints = config.pipeline.keep_checkpoints + 1 + before_decay;  // with one that is being written
  const int64_t copies = config.optimizer.local_sgd() ? drafter_workers : 1;  // each saves a whole state of its own
  const int64_t drafters = 2 + 2 + 4 * copies;  // the last and the best in bf16, and a better one's weights in fp32
  return parameters_of(config.drafter) * (copies * checkpoints * kStateBytesPerParameter + drafters);
}

Flops target_flops(const RunConfig& config, const FeatureSource& source) {
  const FeatureCost cost =
      source.cost(config.features(), config.batch_tokens, ops::Precision::kBf16, /*has_fp8=*/false);
  return {cost.gemm_flops, cost.mixing_flops};
}

Flops drafter_flops(const RunConfig& config) {
  const DrafterCost cost = drafter_cost(config.drafter, 2, {config.batch_tokens, config.anchors});
  const int64_t teacher_rows =
      config.batch_tokens * ((config.loss.needs_teacher() ? 1 : 0) + (config.loss.target_labels ? 1 : 0));
  const int64_t sampled_rows = config.loss.head_samples > 0 ? config.anchors * config.drafter.drafts() : 0;
  const int64_t head_row = 2 * config.drafter.vocabulary * config.drafter.hidden;
  return {cost.gemm_flops + static_cast<double>((teacher_rows - sampled_rows) * head_row), cost.attention_flops};
}

void estimate_muon(const PlanInputs& inputs, Plan& plan) {
  if (inputs.config.optimizer.rule != OptimizerConfig::kMuon) return;
  const MuonCost cost = muon_cost(inputs.config.drafter, shards(inputs, plan));
  plan.muon_scratch_bytes = cost.scratch_elements * ops::element_bytes(plan.precision);
  plan.muon_flops = cost.flops;
}

DeviceBytes estimate_bytes(const PlanInputs& inputs, const Plan& plan, const DevicePlan& device) {
  const RunConfig& config = inputs.config;
  const int64_t features = config.batch_tokens * config.feature_width() * ops::element_bytes(plan.precision);
  const int64_t workspace = workspace_bytes(device.device);
  const FeatureCost target =
      inputs.source.cost(config.features(), config.batch_tokens, plan.target_precision, device.card.keeps_fp8_blocks);

  // A target worker has a second copy of its output if that leaves the device, and a drafter worker has one for its
  // graphs besides its queue.
  const bool sends_away = plan.devices.size() > 1 || config.pipeline.host_staging;
  const int64_t target_worker = target.activation_bytes + (sends_away ? 2 : 1) * features + workspace;
  const int64_t drafter_worker = drafter_worker_bytes(inputs, plan) + (plan.feature_buffers + 1) * features + workspace;

  const int64_t for_long_rows = config.long_row == 0
                                    ? 0
                                    : inputs.source.long_row_bytes(config.features(), config.batch_tokens,
                                                                   config.long_row, plan.target_precision);
  const int64_t training = (device.targets > 0 ? target.weight_bytes : 0) +
                           device.targets * (target_worker + for_long_rows) +
                           device.drafters * (drafter_worker + drafter_bytes_for_long_rows(config, plan));
  // Before training, the first target worker's device writes the held-out replies.
  // For a long prompt its batch wants room for two passes and the caches, and leaves up to a twentieth of what is free.
  const int64_t pass_tokens = 2 * BatchLimits::on(device.device).prefill_tokens;
  const int64_t long_reply =
      config.long_row == 0
          ? 0
          : inputs.source.long_row_bytes(config.features(), pass_tokens, config.long_row, plan.target_precision) * 20 /
                19;
  const bool replies = device.targets > 0 && device.device == plan.target_devices[0];
  DeviceBytes bytes{shared_vocabulary_bytes(config.target, plan, device), training,
                    replies ? target.replying_weight_bytes + target_worker + long_reply : 0};
  for (const CutTarget& cut : plan.cut_targets) {
    for (int64_t stage = 0; stage < std::ssize(cut.layers); ++stage) {
      if (cut.devices[stage] == device.device)
        bytes = bytes + StageEstimate(inputs, plan, cut, stage).bytes(cut.layers[stage]);
    }
  }
  return bytes;
}

Json estimate_long_rows(const PlanInputs& inputs, const Plan& plan) {
  const RunConfig& config = inputs.config;
  const Card& card = plan.devices.front().card;
  const Flops one = target_flops(config, inputs.source);
  const FeatureCost two =
      inputs.source.cost(config.features(), 2 * config.batch_tokens, ops::Precision::kBf16, /*has_fp8=*/false);
  const double target = seconds_for(one, plan.target_precision, card);
  const double drafter = seconds_for(drafter_flops(config), plan.precision, card);
  // The second half of a row of two micro-batches sees every key of the first.
  const double attention = seconds_for({.mixing = two.mixing_flops - 2 * one.mixing}, plan.target_precision, card);
  const double scale = plan.step_seconds / static_cast<double>(config.accumulate) / (target + drafter);
  const auto tokens = static_cast<double>(config.batch_tokens);
  return {{"token_seconds", scale * target / tokens},
          {"key_seconds", scale * attention / (tokens * tokens)},
          {"anchors_seconds", scale * drafter}};
}

double estimate_drafter_seconds(const PlanInputs& inputs, const Plan& plan, const DevicePlan& device) {
  if (device.drafters == 0) return 0;
  const double micro_batches =
      static_cast<double>(inputs.config.accumulate) / static_cast<double>(drafter_workers(inputs, plan));
  return static_cast<double>(device.drafters) * drafter_worker_seconds(inputs, plan, device.card, micro_batches);
}

// Each worker receives the other workers' shares: of fp32 gradients, and then of the weights. Muon gathers the
// gradients and scatters its update besides. Local SGD averages fp32 weights instead.
double estimate_exchange_seconds(const PlanInputs& inputs, const Plan& plan) {
  const OptimizerConfig& optimizer = inputs.config.optimizer;
  const int64_t devices = inputs.processes * std::ranges::count_if(plan.devices, &DevicePlan::drafters);
  const double link = inputs.machine.card(plan.drafter_devices[0]).link_bytes_per_second;
  if (devices == 1 || link == 0) return 0;
  const int64_t each_step = 4 + ops::element_bytes(plan.precision) + (optimizer.rule == OptimizerConfig::kMuon ? 8 : 0);
  const double bytes =
      optimizer.local_sgd() ? 8 / static_cast<double>(optimizer.sync_every) : static_cast<double>(each_step);
  return bytes * static_cast<double>(parameters_of(inputs.config.drafter)) * (1 - 1 / static_cast<double>(devices)) /
         link;
}

// A step lasts until the busiest drafter worker is done, and until the targets have made every micro-batch in the time
// that the drafters on their devices leave them. Targets go on during the exchange.
double estimate_step_seconds(const PlanInputs& inputs, const Plan& plan, double exchange_seconds) {
  const auto most_each = static_cast<double>(ceil_div(inputs.config.accumulate, drafter_workers(inputs, plan)));
  double slowest_drafter = 0;
  for (const DevicePlan& device : plan.devices) {
    if (device.drafters == 0) continue;
    const double each = drafter_worker_seconds(inputs, plan, device.card, most_each);
    slowest_drafter = std::max(slowest_drafter, static_cast<double>(device.drafters) * each);
  }
  const std::vector<TargetLoad> loads = target_loads(inputs, plan);
  const auto is_enough = [&](double seconds) {
    double made = 0;
    for (const TargetLoad& load : loads) made += load.micro_batches_in(seconds);
    return made * static_cast<double>(inputs.processes) >= static_cast<double>(inputs.config.accumulate);
  };
  double enough = slowest_drafter + exchange_seconds;
  double too_few = enough;
  while (!is_enough(enough)) enough *= 2;
  for (int round = 0; round < kBisections; ++round) {
    const double middle = std::midpoint(too_few, enough);
    (is_enough(middle) ? enough : too_few) = middle;
  }
  return enough;
}

}  // namespace blockdraft
