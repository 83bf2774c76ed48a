// A whole run: from token rows to an exported drafter, resuming if its folder holds a checkpoint.
#pragma once

#include "base/worker_threads.h"
#include "features/server/client.h"
#include "train/distributed/cluster.h"
#include "train/plan/plan.h"
#include "train/run/run_folder.h"

namespace blockdraft {

struct TrainingData {
  TokenRows rows;
  TokenLists eval_prompts;     // if there are any, no row is held out
  ReplySettings replies;       // for the held-out prompts; with no stop tokens, the target's own
  std::vector<Target> loaded;  // whole copies of the target, which the run takes over so as not to load it again
  int64_t max_length = 0;      // rows are trained whole up to this many tokens, or up to `batch_tokens` if that is more
};

/// Called on the thread that calls `run`, and but for `should_stop` and `on_stuck` only in the leading process.
struct Observer {
  Progress progress = no_progress;
  std::function<void(const std::string&)> warn = [](const std::string&) {};
  /// The first step is about to begin. It is given summary.json as it then stands.
  std::function<void(const Json&)> on_start = [](const Json&) {};
  /// A line of metrics.jsonl.
  std::function<void(const Json&)> on_metrics = [](const Json&) {};
  /// Asked while training. After a yes the run saves and returns, with "finished" false.
  std::function<bool()> should_stop = [] { return false; };
  /// After an error a worker is stuck, in a driver or a socket, and `run` cannot return until it wakes. A program may
  /// end the process here.
  WorkerThreads::OnStuck on_stuck = WorkerThreads::print_to_stderr;
  /// A drafter is about to become RUN/best, and files may be added to its folder. It is given the summary as of then.
  std::function<void(const std::string& folder, const Json&)> on_best = [](const std::string&, const Json&) {};
};

class TrainingRun {
 public:
  /// Checks all that can be checked without data or weights, plans the run, and claims its folder. With
  /// `servers`, those run the target.
  explicit TrainingRun(TrainSettings settings, Cluster cluster = {}, std::shared_ptr<ServerClient> servers = {});

  /// As given, with what has been decided since filled in.
  const TrainSettings& settings() const { return settings_; }
  const RunConfig& config() const { return config_; }
  const Plan& plan() const { return plan_; }

  /// For a caller that chooses the mask token from the data. Call it before `run`, in every process.
  void set_mask_token(int32_t token);

  /// Refuses servers whose states are not those that the run needs, and returns "warnings" and a "sample" of the
  /// states. It needs no data, so call it before the servers write replies: in the first process, and then with that
  /// one's sample in one process of each other machine, where the same URL may be another server.
  Json check_feature_servers(const Json& first_sample);

  /// Returns summary.json. Every process of the cluster must call it, with the same data.
  Json run(TrainingData data, const Observer& observer = {});

  /// Lets other runs use the folder, as destruction does.
  void release() { folder_.release(); }

 private:
  class Session;

  Cluster cluster_;
  RunFolder folder_;
  TrainSettings settings_;
  RunConfig config_;
  Plan plan_;
  std::shared_ptr<ServerClient> servers_;
  Json server_findings_;  // of `check_feature_servers`
};

}  // namespace blockdraft
