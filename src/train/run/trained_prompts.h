// The prompts that a run has trained on, so that a run which starts from it holds out none of them. The file has 8
// bytes for each of `Dataset::prompts_of`. It is appended to after each step, so no checkpoint is ahead of it.
#pragma once

#include <fstream>

#include "data/dataset.h"
#include "train/config/run_config.h"

namespace blockdraft {

/// In a run's folder, and in its copy of --init for the runs that it descends from.
constexpr const char* kTrainedPromptsName = "trained-prompts";

/// Empty if `folder` has no such file.
PromptHashes read_trained_prompts(const Path& folder);

// A run of the first release recorded neither its prompts nor its split, but its record and its rows decide both.

/// The content of the file, for all the steps that the run was to take. Nothing if `rows` are not the run's.
std::optional<std::string> recall_trained_prompts(const Path& run, TokenRows rows);
/// The same for a run that may have trained on any of `rows`.
std::string all_prompts(const TokenRows& rows);
/// Gives the run its file and its "split". Returns false, and writes nothing, if `rows` are not the run's.
bool record_prompts(const Path& run, TokenRows rows);

class TrainedPromptsLog {
 public:
  /// A run that resumes without the file, as one of the first release does, gets it for the steps so far.
  TrainedPromptsLog(const Path& folder, const Dataset& data, int64_t accumulate, const RunLength& length,
                    int64_t resumed_from);

  void add_step(int64_t step);

 private:
  Path path_;
  const Dataset& data_;
  int64_t accumulate_;
  int64_t all_seen_;  // the micro-batch by which the run has been through the whole of `data_`
  std::ofstream file_;
};

}  // namespace blockdraft
