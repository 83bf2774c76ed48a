// Trainer and Recipe, as release 0.1 had them. New code includes blockdraft/train.h, and uses TrainingRun and
// RunConfig.
#pragma once

#include "data/dataset.h"
#include "decode/replies.h"
#include "drafter/weights.h"
#include "train/run/training_run.h"

namespace blockdraft {

struct Recipe {
  Recipe(TrainSettings given, TargetConfig target_config)
      : settings(std::move(given)), target(std::move(target_config)) {
    const RunConfig config = resolve(settings, target);
    write_back(config, settings);
    drafter = config.drafter;
    loss = config.loss;
  }

  TrainSettings settings;
  TargetConfig target;
  DrafterConfig drafter;
  Loss loss;

  int64_t anchors() const { return *settings.anchors; }
  int64_t accumulate() const { return *settings.accumulate; }
  int64_t target_depth() const { return loss.needs_teacher() ? target.layers : drafter.tapped_depth(); }
  int64_t readout_width() const { return FeatureSpec{drafter.taps, loss.needs_teacher()}.width(target); }

  void fit_to_epoch(int64_t micro_batches) {
    write_back(resolve_length(settings, resolve(settings, target), micro_batches), settings);
  }
};

class Trainer {
 public:
  explicit Trainer(TrainSettings settings, Cluster cluster = {})
      : run_(std::move(settings), std::move(cluster)),
        recipe_(run_.settings(), TargetConfig::read(run_.settings().target)) {}

  const Recipe& recipe() const { return recipe_; }
  const Plan& plan() const { return run_.plan(); }

  Json run(TrainingData data, const Observer& observer = {}) {
    Observer updating = observer;
    updating.on_start = [&](const Json& summary) {
      recipe_.settings = run_.settings();  // which by now has the steps
      observer.on_start(summary);
    };
    Json summary = run_.run(std::move(data), updating);
    recipe_.settings = run_.settings();
    return summary;
  }

  void release() { run_.release(); }

 private:
  TrainingRun run_;
  Recipe recipe_;
};

}  // namespace blockdraft
