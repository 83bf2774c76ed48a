#include "train/plan/reply_estimate.h"

#include "base/arithmetic.h"
#include "features/target_source.h"
#include "generate/batch_size.h"
#include "ops/decode/cached_delta.h"
#include "target/cost.h"
#include "train/plan/estimates.h"

namespace blockdraft {
namespace {

/// For each of a writer's groups of sequences.
CacheRoom room_beside_weights(const FeatureSource& source, ops::Precision precision, const Machine& machine,
                              const std::vector<at::Device>& devices) {
  const TargetConfig& config = *source.config();
  const LayerCosts& costs = source.layer_costs(1, precision, machine.card(devices[0]).keeps_fp8_blocks);
  std::vector<int64_t> free_bytes;
  free_bytes.reserve(devices.size());
  for (const at::Device device : devices) free_bytes.push_back(machine.card(device).free_bytes);
  const std::vector<LayerRange> layers = cut_by_memory(costs, config, precision, free_bytes);
  const int64_t pass_tokens = BatchLimits::on(devices[0], std::ssize(devices)).prefill_tokens;
  CacheRoom room;
  for (size_t stage = 0; stage < devices.size(); ++stage) {
    const int64_t weights =
        costs.of(layers[stage]).weight_bytes + (stage == 0 ? vocabulary_bytes(config, precision) : 0);
    const int64_t share = (free_bytes[stage] - weights) / std::ssize(devices);
    room.add(config, layers[stage], nullptr, precision, devices[stage],
             room_for_caches(with_only(layers[stage], config), precision, share, pass_tokens));
  }
  return room;
}

}  // namespace

ReplyEstimate estimate_replies(const Path& target, ops::Precision precision, const Machine& machine,
                               const std::vector<std::vector<at::Device>>& writers, const ReplyLoad& load) {
  const TargetConfig config = TargetConfig::read(target);
  const auto source = open_target_source(target);
  const CacheCosts costs(config, nullptr, precision);
  const auto real = [](int64_t count) { return static_cast<double>(count); };
  const double head_weights = real(config.vocabulary * config.hidden);
  const double state_bytes = real(costs.state) * (1 + 1.0 / ops::kStepsPerWrite);
  const int64_t context = load.prompt_tokens + load.reply_tokens / 2;
  const double key_value_bytes =
      real(costs.page * context + costs.window_page * std::min(context, costs.window)) / ops::kPageTokens;

  ReplyEstimate estimate;
  double replies_per_second = 0;
  for (const std::vector<at::Device>& devices : writers) {
    const Card& card = machine.card(devices[0]);
    const auto groups = std::ssize(devices);
    const BatchLimits limits = BatchLimits::on(devices[0], groups);
    const FeatureCost prompt =
        source->cost({.final_hidden = true}, load.prompt_tokens, precision, card.keeps_fp8_blocks);
    const CacheRoom room = room_beside_weights(*source, precision, machine, devices);
    const BatchDemand demand{
        .sequences = std::min(ceil_div(load.replies, std::ssize(writers) * groups), limits.sequences),
        .longest = load.prompt_tokens + load.max_new_tokens,
        .mean = load.prompt_tokens + load.reply_tokens,
        .pass_tokens = limits.prefill_tokens,
        .mean_reply = load.reply_tokens};
    const BatchSize size = fit_batch(costs, demand, limits.cache_bytes, room);
    if (!room.holds(size.caches)) continue;

    // A step's products wait either for the weights or for the arithmetic. Each sequence reads its own caches besides.
    const double sequences = real(size.sequences);
    const double weight_bytes = real(prompt.weight_bytes) + head_weights * real(ops::element_bytes(precision));
    const Flops token{prompt.gemm_flops / real(load.prompt_tokens), 2 * head_weights};  // the head is never FP8
    const double step = std::max(seconds_to_read(weight_bytes, card), sequences * seconds_for(token, precision, card)) +
                        sequences * seconds_to_read(state_bytes + key_value_bytes, card);
    const double prefill = seconds_for({prompt.gemm_flops, prompt.mixing_flops}, precision, card);
    const double at_once = devices.front() == devices.back() ? 1 : static_cast<double>(groups);
    replies_per_second += at_once / (prefill + real(load.reply_tokens) * step / sequences);
    ++estimate.writers;
  }
  if (estimate.writers > 0) estimate.seconds = real(load.replies) / replies_per_second;
  return estimate;
}

}  // namespace blockdraft
