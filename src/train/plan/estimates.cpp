#include "train/plan/estimates.h"

#include <numeric>

#include "base/arithmetic.h"
#include "drafter/cost.h"
#include "drafter/variants/variant.h"
#include "generate/batch_size.h"
#include "target/cost.h"
#include "train/optim/muon.h"

namespace blockdraft {
namespace {

constexpr int64_t kWorkspaceBytes = 96 << 20;  // of the libraries, for each worker on a GPU
constexpr double kShareOfCeiling = 0.85;
constexpr double kFp8SpeedUp = 1.6;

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
  if (config.loss.needs_teacher()) {
    const int64_t teacher_rows = std::min(plan.head_rows, config.batch_tokens) + 3 * drafter.drafts();
    return teacher_rows * drafter.vocabulary * ops::element_bytes(plan.precision);
  }
  if (plan.precision != ops::Precision::kFp8 || drafter.variant->reads_logits()) return 0;
  // In FP8 the head is held again, once in each orientation, and its logits have a quantised copy.
  return (2 * drafter.hidden + plan.head_rows) * drafter.vocabulary;
}

/// Less its features and workspace.
int64_t drafter_worker_bytes(const PlanInputs& inputs, const Plan& plan) {
  const RunConfig& config = inputs.config;
  const int64_t element = ops::element_bytes(plan.precision);
  const DrafterCost cost =
      drafter_cost(config.drafter, element, {config.batch_tokens, config.anchors, plan.chunk_anchors, plan.head_rows});
  const int64_t weights_and_gradients = cost.parameters * (element + 4);
  const int64_t state = cost.parameters * kStateBytesPerParameter / shards(inputs, plan);
  const int64_t muon = config.optimizer.rule == OptimizerConfig::kMuon
                           ? muon_scratch_bytes(config.drafter, element, shards(inputs, plan))
                           : 0;
  return weights_and_gradients + state + cost.activation_bytes + head_bytes(config, plan) + muon;
}

/// A long row's passes are no graphs, so they have activations of their own. They read its features where they arrive.
int64_t drafter_bytes_for_long_rows(const RunConfig& config, const Plan& plan) {
  if (config.long_row == 0) return 0;
  const BatchShape shape = config.long_shape();
  const int64_t element = ops::element_bytes(plan.precision);
  const DrafterCost cost =
      drafter_cost(config.drafter, element, {shape.tokens, shape.anchors, plan.chunk_anchors, plan.head_rows});
  const int64_t quantised = plan.precision == ops::Precision::kFp8 ? 1 : 0;  // a copy of the features, for `fc`
  const int64_t per_token =
      config.feature_width() * (plan.long_buffers * element + quantised) + 2 * config.drafter.hidden * element;
  return cost.activation_bytes + head_bytes(config, plan) + shape.tokens * per_token;
}

/// Workers on one device share the vocabulary, unless they compute in different dtypes.
int64_t shared_vocabulary_bytes(const TargetInfo& target, const Plan& plan, const DevicePlan& device) {
  const int64_t of_targets = device.targets > 0 ? vocabulary_bytes(target, plan.target_precision) : 0;
  const int64_t of_drafters = device.drafters > 0 ? vocabulary_bytes(target, plan.precision) : 0;
  return of_targets == of_drafters ? of_targets : of_targets + of_drafters;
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
  const std::vector<int64_t> buckets = bucket_sizes(config.drafter);
  return std::reduce(buckets.begin(), buckets.end()) * (copies * checkpoints * kStateBytesPerParameter + drafters);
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
  const auto teacher = static_cast<double>(2 * teacher_rows * config.drafter.vocabulary * config.drafter.hidden);
  return {cost.gemm_flops + teacher, cost.attention_flops};
}

int64_t estimate_peak_bytes(const PlanInputs& inputs, const Plan& plan, const DevicePlan& device) {
  const RunConfig& config = inputs.config;
  const int64_t features = config.batch_tokens * config.feature_width() * ops::element_bytes(plan.precision);
  const int64_t workspace = device.device.is_cpu() ? 0 : kWorkspaceBytes;
  const FeatureCost target =
      inputs.source.cost(config.features(), config.batch_tokens, plan.target_precision, device.card.has_fp8);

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
  // For a long prompt its batch wants room for two passes and the caches, and leaves a twentieth of what is free.
  const int64_t pass_tokens = 2 * BatchLimits::on(device.device).prefill_tokens;
  const int64_t long_reply =
      config.long_row == 0
          ? 0
          : inputs.source.long_row_bytes(config.features(), pass_tokens, config.long_row, plan.target_precision) * 20 /
                19;
  const int64_t replying =
      device.device == plan.target_devices[0] ? target.replying_weight_bytes + target_worker + long_reply : 0;
  return shared_vocabulary_bytes(config.target, plan, device) + std::max(training, replying);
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

// A step lasts until the busiest drafter worker is done, and until the target workers have made every micro-batch in
// the time that the drafters on their devices leave them.
double estimate_step_seconds(const PlanInputs& inputs, const Plan& plan) {
  const RunConfig& config = inputs.config;
  const int64_t drafters = drafter_workers(inputs, plan);
  const auto micro_batches = static_cast<double>(config.accumulate);
  const bool muon = config.optimizer.rule == OptimizerConfig::kMuon;
  const Flops update{.gemm = muon ? muon_flops(config.drafter, shards(inputs, plan)) : 0};
  double slowest_drafter = 0;
  double target_work = micro_batches / static_cast<double>(inputs.processes);  // in micro-batches
  double target_rate = 0;
  for (const DevicePlan& device : plan.devices) {
    const auto workers = static_cast<double>(device.drafters);
    const double passes = workers * seconds_for(drafter_flops(config), plan.precision, device.card);
    const double updates = workers * seconds_for(update, ops::Precision::kBf16, device.card);
    slowest_drafter =
        std::max(slowest_drafter, passes * static_cast<double>(ceil_div(config.accumulate, drafters)) + updates);
    if (device.targets == 0) continue;
    const double target_seconds = seconds_for(target_flops(config, inputs.source), plan.target_precision, device.card);
    if (target_seconds == 0) continue;
    target_work += (passes * micro_batches / static_cast<double>(drafters) + updates) / target_seconds;
    target_rate += 1 / target_seconds;
  }
  return target_rate > 0 ? std::max(slowest_drafter, target_work / target_rate) : slowest_drafter;
}

}  // namespace blockdraft
