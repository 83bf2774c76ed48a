// The real pipeline around models so small that a probe's delays are all that takes time.
#pragma once

#include "train/run/devices.h"

namespace blockdraft::testing {

class SmallPipeline {
 public:
  SmallPipeline(int64_t targets, int64_t drafters, const Json& settings)
      : recipe_(recipe_for(targets, drafters, settings)),
        plan_(make_plan(recipe_, Machine())),
        models_(recipe_, plan_),
        data_(TokenRows::copy_of({{{1, 2, 3, 4}, {0, 1, 1, 1}}}, recipe_.target.vocabulary), {4, 2}) {
    recipe_.fit_to_epoch(data_.size());
    models_.draw_at_random(/*targets=*/false);
  }

  PipelineResult run(decltype(PipelineInputs::probe) probe, const PipelineCallbacks& listener = {}) const {
    return run_pipeline({.recipe = recipe_,
                         .plan = plan_,
                         .data = data_,
                         .exam = Exam(),
                         .targets = models_.target_seats(),
                         .drafters = models_.drafter_seats(),
                         .probe = std::move(probe)},
                        listener);
  }

 private:
  static Recipe recipe_for(int64_t targets, int64_t drafters, Json settings) {
    settings.update({{"target_devices", std::vector<std::string>(targets, "cpu")},
                     {"drafter_devices", std::vector<std::string>(drafters, "cpu")},
                     {"layers", 1},
                     {"block_size", 2},
                     {"batch_tokens", 4},
                     {"anchors", 2}});
    const Json target{{"model_type", "llama"},  {"vocab_size", 8},        {"hidden_size", 8},
                      {"intermediate_size", 8}, {"num_hidden_layers", 2}, {"num_attention_heads", 1}};
    return {TrainSettings::from_json(settings), TargetConfig::parse({target, "a small target"})};
  }

  Recipe recipe_;
  Plan plan_;
  Models models_;
  Dataset data_;
};

}  // namespace blockdraft::testing
