// A run's settings once every default has been decided. Unlike TrainSettings, nothing here is optional.
#pragma once

#include "base/arithmetic.h"
#include "drafter/config.h"
#include "drafter/loss.h"
#include "features/source.h"
#include "train/config/settings.h"

namespace blockdraft {

struct OptimizerConfig {
  enum Rule { kAdamW, kMuon };
  enum Schedule { kCosine, kConstant, kWarmupStableDecay };

  Rule rule = kAdamW;
  Schedule schedule = kCosine;
  double lr = 0;
  double adamw_lr_share = 1;  // of `lr`, for the parameters that Muon leaves to AdamW
  double warmup = 0;          // a share of the steps
  double weight_decay = 0;
  double clip = 0;         // 0 for none
  int64_t sync_every = 1;  // above 1, local SGD

  bool local_sgd() const { return sync_every > 1; }
};

/// What changes how a run goes, and not its result.
struct PipelineConfig {
  bool graphs = true;
  bool host_staging = false;
  double stall_timeout = 0;
  int64_t keep_checkpoints = 0;
};

/// All that follows from the settings and the target. The Plan has what follows from the machine, and RunLength what
/// follows from the data.
struct RunConfig {
  TargetInfo target;
  DrafterConfig drafter;
  std::string init;  // the folder of the drafter to start from; empty for random weights
  Loss loss;
  uint64_t seed = 0;
  int64_t batch_tokens = 0;
  int64_t anchors = 0;
  int64_t accumulate = 0;
  double copy_share = 0;
  OptimizerConfig optimizer;
  PipelineConfig pipeline;
  /// Set from the data: the most tokens that a tree or a row above `batch_tokens` has, or 0 if there is none.
  int64_t long_row = 0;

  FeatureSpec features() const { return {drafter.taps, loss.needs_final_hidden()}; }
  /// The largest that a long row can need.
  BatchShape long_shape() const { return long_shape(long_row, ceil_div(long_row, batch_tokens) * anchors); }
  BatchShape long_shape(int64_t tokens, int64_t blocks) const;
  static int64_t padded_long_row(int64_t tokens);
  int64_t feature_width() const { return features().width(target); }
};

/// In optimizer steps. An interval of 0 means only at the end.
struct RunLength {
  int64_t steps = 0;
  int64_t eval_every = 0;
  int64_t save_every = 0;
  int64_t extended_after = 0;  // the step from which --extend last went on, or 0
  int64_t kept_warmup = 0;     // the steps of an extended run's warm-up, which no longer follow from `steps`
  int64_t kept_ramp = 0;       // the steps in which its rate was to reach the peak: more, if the warm-up was cut short
};

/// Reads no weights. Refuses settings that are impossible for this target, or that contradict `settings.init`.
RunConfig resolve(const TrainSettings& settings, const TargetInfo& target);
RunLength resolve_length(const TrainSettings& settings, const RunConfig& config, int64_t micro_batches_per_epoch);

/// These spell out in `settings` what was decided, for the run's records.
void write_back(const RunConfig& config, TrainSettings& settings);
void write_back(const RunLength& length, TrainSettings& settings);

}  // namespace blockdraft
