// The folder of one run. run.json marks it as one, and records what the run is, so that only the same run resumes
// there.
#pragma once

#include <memory>

#include "base/json.h"
#include "drafter/feature_scales.h"
#include "train/checkpoint/checkpoint.h"

namespace blockdraft {

/// Whether this file is a run.json that blockdraft wrote.
bool is_run_record(const Path& path);

enum class Lock { kTaken, kBusy, kUnsupported };

/// Of flock's errno. Only one means that another holds the lock; the others come from file systems without locks.
Lock lock_failure(int error);
Lock take_lock(const File& file);

class RunFolder {
 public:
  /// Version 2 adds settings that version 1 would ignore, the drafter's config, what --extend decided, and the feature
  /// scales, without which the checkpoints' `fc` would be misread. A record of version 1 means the engine's defaults
  /// for all of them.
  static constexpr int kFormatVersion = 2;

  /// Writes nothing. Refuses a folder that holds anything but a run.
  explicit RunFolder(Path path);

  /// Creates the folder, and keeps other runs out of it for as long as this object lives.
  void claim();
  void release() { lock_.reset(); }
  /// Set if `claim` could not keep other runs out.
  const std::optional<std::string>& lock_warning() const { return lock_warning_; }

  /// run.json, or an empty object if the run has left nothing that a new one would destroy.
  const Json& record() const { return record_; }
  /// Refuses, by name, every entry of `identity` that differs from the record's. Null entries are not yet known.
  /// Entries that are `extensible` may differ if the run is `extending`, and the refusal otherwise says so.
  void require_same(const Json& identity, const std::vector<std::string>& extensible, bool extending) const;
  /// `record` is this folder's, as the leading process has it.
  FeatureScales recorded_scales(const Json& record, const DrafterConfig& config) const;
  /// Merges `entries` into run.json.
  void remember(const Json& entries);

  const Checkpoints& checkpoints() const { return checkpoints_; }
  Path drafter() const { return path_ / "drafter"; }
  Path best() const { return path_ / "best"; }
  Path metrics() const { return path_ / "metrics.jsonl"; }
  Path summary() const { return path_ / "summary.json"; }
  const Path& path() const { return path_; }

 private:
  Path record_path() const { return path_ / "run.json"; }
  void read_record();

  Path path_;
  Checkpoints checkpoints_;
  Json record_;
  std::unique_ptr<File> lock_;
  std::optional<std::string> lock_warning_;
};

}  // namespace blockdraft
