// Training state on disk: checkpoints/step-N/part-R-of-M.safetensors, one file from each drafter worker. A file appears
// whole or not at all and carries its own checksum, so a checkpoint needs no index and its writers never wait for each
// other: it is complete when all its files are there.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "base/safetensors.h"

namespace blockdraft {

/// One worker's share of the state. Vectors are consecutive shards of equal length, and scalars are the same in all.
struct StatePart {
  NamedTensors tensors;  // fp32
  int64_t rank = 0;
  int64_t workers = 1;
  bool whole = false;  // each worker has its own version of everything instead
};

/// The master weights of bucket N are the tensor of this name followed by N.
constexpr std::string_view kMasterPrefix = "master.";

class Checkpoints {
 public:
  static constexpr int kFormatVersion = 1;

  explicit Checkpoints(Path folder) : folder_(std::move(folder)) {}

  /// Steps whose files are all there, ascending.
  std::vector<int64_t> complete_steps() const;

  /// The latest step that is complete and undamaged, or 0 if none was ever completed. Later ones are moved out of the
  /// way, with a warning if they are damaged. If all are damaged it refuses, and touches nothing.
  int64_t recover(const std::function<void(const std::string&)>& warn) const;

  /// Fills `part`, whatever the number of workers that saved. Whole versions are averaged if that number has changed.
  void restore(int64_t step, const StatePart& part) const;

  /// The tensors must be on the host.
  void save(int64_t step, const StatePart& part) const;

  /// Deletes what is older than the last `keep` complete checkpoints, but for that of step `spared`.
  void prune(int64_t keep, int64_t spared = -1) const;

  /// Deletes all that follow `step`, unless its own is missing or damaged. Returns whether it did.
  bool rewind_to(int64_t step) const;

  /// Verified, and in order of rank. They stay readable if the checkpoint is then pruned.
  std::vector<NamedTensors> read(int64_t step) const;

  Path folder_of(int64_t step) const;

 private:
  std::vector<int64_t> begun_steps() const;
  /// In order of rank, or empty if any is missing.
  std::vector<Path> files_of(int64_t step) const;

  Path folder_;
};

/// Refuses a file that is not exactly what was saved, or is of a later format.
void verify_checkpoint_file(const Path& path);

}  // namespace blockdraft
