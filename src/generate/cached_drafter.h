// A drafter that keeps the keys and values of its context from one round to the next.
#pragma once

#include "drafter/drafter.h"
#include "generate/cached_target.h"

namespace blockdraft {

class CachedDrafter {
 public:
  /// Its pages go by the target's page table. A sequence must hold pages for a block after its context.
  CachedDrafter(const Drafter& drafter, const CacheSize& size);

  /// Writes each sequence's equal share of features [rows, taps * H] behind its length. Rows past the next length do
  /// no harm.
  void remember(const Tensor& features, const ops::Places& places);

  /// anchors [S] int32 stand at the lengths -> logits [S * drafts, V] for the positions after them.
  Tensor draft(const Tensor& anchors, const ops::Places& places);

  const DrafterConfig& config() const { return drafter_.config(); }
  const Tensor& key_values() const { return key_values_; }

 private:
  const Drafter& drafter_;
  Tensor key_values_;
  ops::Tree blocks_;  // [sequences, block_size], whose tokens are masks from the second on
};

}  // namespace blockdraft
