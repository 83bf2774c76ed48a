// RUN/best. After an evaluation that beats all before it, the drafter workers save their shards of the weights in a
// folder of states. The leading process makes a drafter of them once all are there.
#pragma once

#include <map>

#include "base/json.h"
#include "train/checkpoint/checkpoint.h"

namespace blockdraft {

class BestDrafter {
 public:
  /// Writes the drafter of an evaluation, from `states()`, into a folder.
  using Writer = std::function<void(const Json& evaluation, const Path& folder)>;

  explicit BestDrafter(Path folder);

  const Checkpoints& states() const { return states_; }
  /// The highest acceptance length that was kept or expected, or 0.
  double score() const { return score_; }

  /// Takes note of a line of `MetricsLog::evaluations`.
  void expect(const Json& evaluation);
  /// Replaces the folder if the weights of a better evaluation have arrived.
  void update(const Writer& write);
  /// Forgets what has not arrived, and deletes all states. No worker may be saving one.
  void clear_states();

 private:
  Path folder_;
  Path work_;
  Checkpoints states_;
  double score_ = 0;
  std::map<int64_t, Json> expected_;  // by step
};

}  // namespace blockdraft
