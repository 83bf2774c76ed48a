#include "train/plan/reply_estimate.h"

#include "base/arithmetic.h"
#include "features/target_source.h"
#include "generate/batch_size.h"
#include "ops/decode/cached_delta.h"
#include "target/cost.h"
#include "train/plan/estimates.h"

namespace blockdraft {

ReplyEstimate estimate_replies(const Path& target, ops::Precision precision, const Machine& machine,
                               const std::vector<at::Device>& devices, const ReplyLoad& load) {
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
  for (const at::Device device : devices) {
    const Card& card = machine.card(device);
    const BatchLimits limits = BatchLimits::on(device);
    const FeatureCost prompt = source->cost({.final_hidden = true}, load.prompt_tokens, precision, card.has_fp8);
    const int64_t free_bytes = card.free_bytes - prompt.weight_bytes - vocabulary_bytes(config, precision);
    const int64_t room = room_for_caches(config, precision, free_bytes, limits.prefill_tokens);
    const BatchDemand demand{.sequences = std::min(ceil_div(load.replies, std::ssize(devices)), limits.sequences),
                             .longest = load.prompt_tokens + load.max_new_tokens,
                             .mean = load.prompt_tokens + load.reply_tokens,
                             .pass_tokens = limits.prefill_tokens};
    const BatchSize size = fit_batch(costs, demand, std::min(room, limits.cache_bytes));
    if (costs.of(size.caches) > room) continue;

    // A step's products wait either for the weights or for the arithmetic. Each sequence reads its own caches besides.
    const double sequences = real(size.sequences);
    const double weight_bytes = real(prompt.weight_bytes) + head_weights * real(ops::element_bytes(precision));
    const Flops token{prompt.gemm_flops / real(load.prompt_tokens), 2 * head_weights};  // the head is never FP8
    const double step = std::max(seconds_to_read(weight_bytes, card), sequences * seconds_for(token, precision, card)) +
                        sequences * seconds_to_read(state_bytes + key_value_bytes, card);
    const double prefill = seconds_for({prompt.gemm_flops, prompt.mixing_flops}, precision, card);
    replies_per_second += 1 / (prefill + real(load.reply_tokens) * step / sequences);
    ++estimate.writers;
  }
  if (estimate.writers > 0) estimate.seconds = real(load.replies) / replies_per_second;
  return estimate;
}

}  // namespace blockdraft
