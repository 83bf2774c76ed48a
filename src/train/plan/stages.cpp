#include "train/plan/stages.h"

namespace blockdraft {
namespace {

constexpr double kSecondsIfFull = 1e9;  // so that any stage that fits is better than one that does not

}  // namespace

StageEstimate::StageEstimate(const PlanInputs& inputs, const Plan& plan, const CutTarget& target, int64_t stage)
    : card_(inputs.machine.card(target.devices[stage])),
      precision_(plan.target_precision),
      costs_(inputs.source.layer_costs(inputs.config.batch_tokens, precision_, card_.keeps_fp8_blocks)),
      depth_(inputs.config.features().depth(inputs.config.target)),
      workers_(target.workers),
      reply_groups_(std::ssize(target.devices)),
      long_row_(inputs.config.long_row) {
  const RunConfig& config = inputs.config;
  const int64_t element = ops::element_bytes(precision_);
  const int64_t features = config.batch_tokens * config.feature_width() * element;
  const int64_t stream = 2 * config.batch_tokens * config.target.hidden * element;
  // The first stage has the features, the taps that it fetches, and the copy that leaves for a drafter. A later one has
  // the stream that it receives, and about as much of taps.
  worker_bytes_ = (stage == 0 ? 3 * features : 2 * stream) + workspace_bytes(target.devices[stage]);
  const bool is_local = card_.link_bytes_per_second == 0;
  transfer_seconds_ = is_local ? 0 : static_cast<double>(stage == 0 ? features : stream) / card_.link_bytes_per_second;
  if (long_row_ > 0) {
    long_row_bytes_ = inputs.source.long_row_bytes(config.features(), config.batch_tokens, long_row_, precision_) -
                      long_row_ * costs_.of({0, config.target.layers}).key_value_bytes;
  }
}

DeviceBytes StageEstimate::bytes(LayerRange layers) const {
  const auto with = [&](LayerRange held, int64_t passes) {
    const StageCost cost = costs_.of(held);
    const int64_t pass = cost.activation_bytes + worker_bytes_ + long_row_bytes_ + long_row_ * cost.key_value_bytes;
    return held.size() > 0 ? cost.weight_bytes + passes * pass : 0;
  };
  return {.training = with(trained(layers), workers_), .replying = with(layers, reply_groups_)};
}

double StageEstimate::seconds(LayerRange layers) const {
  const StageCost cost = costs_.of(trained(layers));
  return seconds_for({cost.gemm_flops, cost.mixing_flops}, precision_, card_);
}

void assign_layers(const PlanInputs& inputs, Plan& plan) {
  const double targets = static_cast<double>(plan.whole_targets() + std::ssize(plan.cut_targets));
  const double micro_batches =
      static_cast<double>(inputs.config.accumulate) / static_cast<double>(inputs.processes) / targets;
  for (CutTarget& target : plan.cut_targets) {
    struct Before {  // what the device has without this target's layers
      StageEstimate stage;
      DevicePlan device;
      DeviceBytes bytes;
      double seconds;
    };
    std::vector<Before> stages;
    for (const at::Device device : target.devices) {
      const DevicePlan& on = *std::ranges::find(plan.devices, device, &DevicePlan::device);
      stages.push_back({StageEstimate(inputs, plan, target, std::ssize(stages)), on, estimate_bytes(inputs, plan, on),
                        estimate_drafter_seconds(inputs, plan, on)});
    }
    target.layers =
        balance_layers(inputs.config.target.layers, std::ssize(stages), [&](int64_t index, LayerRange layers) {
          Before& before = stages[index];
          before.device.peak_bytes = (before.bytes + before.stage.bytes(layers)).peak();
          return before.device.fits() ? before.seconds + micro_batches * before.stage.seconds(layers)
                                      : kSecondsIfFull * before.device.share_of_memory();
        });
  }
}

}  // namespace blockdraft
