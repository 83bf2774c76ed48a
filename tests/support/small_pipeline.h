// The real pipeline around models so small that a probe's delays are all that takes time.
#pragma once

#include "features/noise_source.h"
#include "features/target_source.h"
#include "train/pipeline/pipeline.h"
#include "train/run/backends.h"

namespace blockdraft::testing {

class SmallPipeline {
 public:
  /// Each of the targets is cut into `stages`.
  SmallPipeline(int64_t targets, int64_t drafters, const Json& settings, int64_t stages = 1)
      : settings_(settings_for(targets, drafters, stages, settings)),
        source_((stages > 1 ? random_target_source : noise_source)(small_target(std::max<int64_t>(stages, 2)), 0)),
        config_(resolve(settings_, source_->info())),
        plan_(make_plan({settings_, config_, *source_, Machine()})),
        backends_(plan_, settings_),
        data_(TokenRows::copy_of({{{1, 2, 3, 4}, {0, 1, 1, 1}}}, config_.target.vocabulary), {4, 2}) {
    source_->load({.spec = config_.features(),
                   .target_workers = backends_.of_targets(),
                   .drafter_workers = backends_.of_drafters(),
                   .cuts = backends_.cuts()},
                  no_progress);
  }

  PipelineResult run(decltype(PipelineProbes::on_micro_batch) probe, const PipelineCallbacks& callbacks = {}) const {
    return run_pipeline({.config = config_,
                         .length = resolve_length(settings_, config_, data_.size()),
                         .plan = plan_,
                         .data = data_,
                         .evaluation = EvalData(),
                         .source = *source_,
                         .targets = backends_.of_targets(),
                         .drafters = backends_.of_drafters(),
                         .cuts = backends_.cuts(),
                         .probes = {.on_micro_batch = std::move(probe)}},
                        callbacks);
  }

 private:
  static TrainSettings settings_for(int64_t targets, int64_t drafters, int64_t stages, Json settings) {
    settings.update({{"target_devices", std::vector(targets, join(std::vector<std::string>(stages, "cpu"), "+"))},
                     {"drafter_devices", std::vector<std::string>(drafters, "cpu")},
                     {"layers", 1},
                     {"block_size", 2},
                     {"batch_tokens", 4},
                     {"anchors", 2}});
    return TrainSettings::from_json(settings);
  }

  static TargetConfig small_target(int64_t layers) {
    const Json target{
        {"model_type", "llama"},       {"vocab_size", 8},         {"hidden_size", 8}, {"intermediate_size", 8},
        {"num_hidden_layers", layers}, {"num_attention_heads", 1}};
    return TargetConfig::parse({target, "a small target"});
  }

  TrainSettings settings_;
  std::unique_ptr<FeatureSource> source_;
  RunConfig config_;
  Plan plan_;
  Backends backends_;
  Dataset data_;
};

}  // namespace blockdraft::testing
