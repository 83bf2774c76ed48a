// The backend of each worker of a plan. Workers on one device with one precision share theirs, but each
// cut target has its own for its first stage, by which it is known.
#pragma once

#include "train/plan/plan.h"

namespace blockdraft {

class Backends {
 public:
  /// GPUs of one kind share a tuner.
  Backends(const Plan& plan, const TrainSettings& settings);

  const std::vector<ops::SharedBackend>& of_targets() const { return of_targets_; }
  const std::vector<ops::SharedBackend>& of_drafters() const { return of_drafters_; }
  const Cuts& cuts() const { return cuts_; }

  /// The tuners' choices, by kind of GPU.
  Json choices() const;
  void adopt(const Json& choices) const;
  void freeze() const;

  /// The path that each op took.
  Json paths() const;
  bool all_fused() const;

  /// The most that the allocator holds, and has held, on any device.
  MemoryUse memory() const;
  /// Returns unused memory to the devices, and measures their peaks from here on.
  void reset_memory() const;

 private:
  struct Entry {
    std::string kind;  // of GPU and of kernels
    ops::SharedBackend backend;
  };

  std::vector<Entry> distinct_;
  std::vector<ops::SharedBackend> of_targets_;
  std::vector<ops::SharedBackend> of_drafters_;
  Cuts cuts_;
};

}  // namespace blockdraft
