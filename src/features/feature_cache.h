// The target's taps, kept for later epochs. Rows are packed the same way in every epoch, so a group of them is the
// unit.
#pragma once

#include <atomic>
#include <optional>
#include <vector>

#include <ATen/core/Tensor.h>

#include "base/files.h"

namespace blockdraft {

/// Any thread may use it. It lasts as long as the process.
class FeatureCache {
 public:
  /// shape is [groups, tokens, width]. With a `folder` it lives in a nameless file there, and otherwise in memory.
  /// Refuses at once if there is no room.
  FeatureCache(at::IntArrayRef shape, at::ScalarType dtype, const std::optional<Path>& folder);

  /// The group's first `tokens` rows on the host, or an undefined tensor if they are not yet kept.
  at::Tensor find(int64_t group, int64_t tokens) const;
  /// Waits for the current stream.
  void keep(int64_t group, const at::Tensor& features);

 private:
  enum State { kAbsent, kBeingWritten, kKept };

  at::Tensor storage_;
  std::vector<std::atomic<State>> states_;
};

}  // namespace blockdraft
