// A whole run: from token rows to an exported drafter, resuming if its folder holds a checkpoint.
#pragma once

#include "eval/held_out.h"
#include "train/pipeline/pipeline.h"
#include "train/run/run_folder.h"

namespace blockdraft {

struct TrainingData {
  TokenRows rows;
  TokenLists eval_prompts;  // if there are any, no row is held out
  ReplySettings replies;    // for the held-out prompts; with no stop tokens, the target's own
};

/// Called on the thread that runs the trainer, and but for `should_stop` only in the leading process.
struct Observer {
  Progress progress = no_progress;
  std::function<void(const std::string&)> warn = [](const std::string&) {};
  /// The first step is about to begin. It is given summary.json as it then stands.
  std::function<void(const Json&)> on_start = [](const Json&) {};
  /// A line of metrics.jsonl.
  std::function<void(const Json&)> on_metrics = [](const Json&) {};
  /// Asked while training. After a yes the run saves and returns, with "finished" false.
  std::function<bool()> should_stop = [] { return false; };
};

class Trainer {
 public:
  /// Checks all that can be checked without data or weights, plans the run, and claims its folder.
  explicit Trainer(TrainSettings settings, Cluster cluster = {});

  const Recipe& recipe() const { return recipe_; }
  const Plan& plan() const { return plan_; }

  /// Returns summary.json. Every process of the cluster must call it, with the same data.
  Json run(TrainingData data, const Observer& observer = {});

  /// Lets other runs use the folder, as destruction does.
  void release() { folder_.release(); }

 private:
  class Session;

  Cluster cluster_;
  RunFolder folder_;
  Recipe recipe_;
  Plan plan_;
};

}  // namespace blockdraft
