// A run's copying exercises. The target writes each once, and the run's folder keeps it, so that every process and
// every resumed run trains on the same text.
#pragma once

#include "base/progress.h"
#include "data/dataset.h"
#include "train/config/run_config.h"

namespace blockdraft {

class StoredExercises {
 public:
  StoredExercises(const Path& run, const RunConfig& config) : path_(run / "exercises.safetensors"), config_(config) {}

  /// Reads those that the folder has.
  void load();
  /// Hands them over, by their numbers. Those that are not written are empty.
  TokenLists take() { return std::move(texts_); }
  /// The numbers of those that a run of `steps` meets, and that are not written.
  std::vector<int64_t> missing(const Dataset& data, int64_t steps) const;
  void write(const std::vector<int64_t>& numbers, const ReplyGenerator& generate, const Progress& progress);
  void clear() const { std::filesystem::remove(path_); }

 private:
  Path path_;
  const RunConfig& config_;
  TokenLists texts_;
};

}  // namespace blockdraft
