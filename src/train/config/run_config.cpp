#include "train/config/run_config.h"

#include <cmath>

#include "base/arithmetic.h"
#include "drafter/variants/variant.h"
#include "train/config/drafter_shape.h"

namespace blockdraft {
namespace {

constexpr int64_t kTokensPerAnchor = 8;
constexpr int64_t kTokensPerSample = 64;  // of the vocabulary; with fewer, the exact product is as cheap
constexpr int64_t kLongTokenGrain = 256;  // both as FP8 products need
constexpr int64_t kLongAnchorGrain = 16;
constexpr int64_t kLargeHidden = 4096;
constexpr int64_t kLargeAccumulate = 8;
constexpr int64_t kMostStepsBetweenEvaluations = 1000;
constexpr int64_t kMostStepsBetweenCheckpoints = 500;

Loss resolve_loss(const TrainSettings& settings, const DrafterConfig& drafter) {
  return {.mix = parse_loss_mix(settings.loss),
          .gamma = settings.gamma.value_or(default_gamma(drafter.block_size)),
          .dpace = settings.weighting.value_or(settings.gamma ? "decay" : "dpace") == "dpace",
          .overlap = drafter.variant->needs_teacher(),
          .target_labels = settings.labels == "target",
          .head_samples = settings.head_samples * kTokensPerSample <= drafter.vocabulary ? settings.head_samples : 0};
}

OptimizerConfig::Schedule schedule_named(const std::string& name) {
  if (name == "cosine") return OptimizerConfig::kCosine;
  return name == "constant" ? OptimizerConfig::kConstant : OptimizerConfig::kWarmupStableDecay;
}

}  // namespace

int64_t RunConfig::padded_long_row(int64_t tokens) { return round_up(tokens, kLongTokenGrain); }

BatchShape RunConfig::long_shape(int64_t tokens, int64_t blocks) const {
  return {padded_long_row(tokens), 1, round_up(std::max<int64_t>(blocks, 1), kLongAnchorGrain), drafter.block_size,
          drafter.shifted()};
}

RunConfig resolve(const TrainSettings& settings, const TargetInfo& target) {
  settings.validate();
  const DrafterConfig drafter = resolve_drafter(settings, target);
  const int64_t anchors = settings.anchors.value_or(ceil_div(settings.batch_tokens, kTokensPerAnchor));
  return {.target = target,
          .drafter = drafter,
          .init = settings.init.value_or(""),
          .loss = resolve_loss(settings, drafter),
          .seed = static_cast<uint64_t>(settings.seed),
          .batch_tokens = settings.batch_tokens,
          .anchors = std::min(anchors, settings.batch_tokens),
          .accumulate = settings.accumulate.value_or(target.hidden >= kLargeHidden ? kLargeAccumulate : 1),
          .copy_share = settings.copy_share,
          .optimizer = {.rule = settings.optimizer == "muon" ? OptimizerConfig::kMuon : OptimizerConfig::kAdamW,
                        .schedule = schedule_named(settings.schedule),
                        .lr = settings.lr,
                        .adamw_lr_share = settings.adamw_lr_share,
                        .warmup = settings.warmup,
                        .weight_decay = settings.weight_decay,
                        .clip = settings.clip,
                        .sync_every = settings.sync_every},
          .pipeline = {.graphs = settings.graphs,
                       .host_staging = settings.host_staging,
                       .stall_timeout = settings.stall_timeout,
                       .keep_checkpoints = settings.keep_checkpoints}};
}

RunLength resolve_length(const TrainSettings& settings, const RunConfig& config, int64_t micro_batches_per_epoch) {
  const double needed =
      settings.epochs * static_cast<double>(micro_batches_per_epoch) / static_cast<double>(config.accumulate);
  const int64_t steps = settings.steps.value_or(std::ceil(needed - 1e-9));
  const int64_t quarter = ceil_div(steps, 4);
  return {.steps = steps,
          .eval_every = settings.eval_every.value_or(std::min(quarter, kMostStepsBetweenEvaluations)),
          .save_every = settings.save_every.value_or(std::min(quarter, kMostStepsBetweenCheckpoints))};
}

void write_back(const RunConfig& config, TrainSettings& settings) {
  write_back(config.drafter, settings);
  settings.weighting = config.loss.dpace ? "dpace" : "decay";
  settings.gamma = config.loss.gamma;
  settings.anchors = config.anchors;
  settings.accumulate = config.accumulate;
}

void write_back(const RunLength& length, TrainSettings& settings) {
  settings.steps = length.steps;
  settings.eval_every = length.eval_every;
  settings.save_every = length.save_every;
}

}  // namespace blockdraft
