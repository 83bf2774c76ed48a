// A micro-batch as the models read it: integer tables of fixed sizes, in one buffer that travels in one copy.
#pragma once

#include <compare>
#include <limits>
#include <span>

#include "data/packing.h"
#include "ops/attention/anchor_attention.h"
#include "ops/packing.h"

namespace blockdraft {

/// Logits are computed for a few blocks at a time. These are the most rows that one such GEMM has: they give it a fixed
/// shape, as a CUDA graph needs, and let it skip slots that have no label.
struct HeadCapacity {
  static constexpr int64_t kAll = std::numeric_limits<int32_t>::max();  // a row for every slot
  static constexpr int64_t kCounted = 0;  // just the rows needed; counting them waits for the device

  int64_t labels = kAll;     // rows of the drafter's logits: one for each labelled slot
  int64_t positions = kAll;  // rows of the teacher's: one for each labelled position that no earlier block had

  auto operator<=>(const HeadCapacity&) const = default;
};

/// The capacities of a micro-batch's tables. What a micro-batch leaves unused is padding.
struct BatchShape {
  int64_t tokens = 0;
  int64_t rows = 0;  // not counting the row that the padding tokens form
  int64_t anchors = 0;
  int64_t block_size = 1;
  bool shifted = false;  // the anchor's slot has a label too
  HeadCapacity head;

  auto operator<=>(const BatchShape&) const = default;
  int64_t drafts() const { return shifted ? block_size : block_size - 1; }
  /// The smallest shape that holds these. It has at least one token and one block, so that no tensor is empty.
  static BatchShape fitting(const PackedRows& rows, int64_t anchors, int64_t block_size, bool shifted = false);
  /// In int32 elements.
  int64_t buffer_size() const;
};

/// The tables are views of one int32 buffer.
struct BatchTables {
  BatchTables() = default;
  BatchTables(const at::Tensor& storage, const BatchShape& shape);

  /// Fills tables in host memory. `anchor_indices` must ascend. Slots past their row's end, or on a token that is not
  /// trained, get the label -1.
  void fill(const PackedRows& rows, std::span<const int32_t> anchor_indices, int32_t mask_token) const;

  BatchShape shape;
  at::Tensor buffer;
  at::Tensor tokens;  // [tokens]
  ops::Packing packing;
  ops::Anchors anchors;
  at::Tensor block_tokens;     // [anchors * block_size]: each anchor's token, then mask tokens
  at::Tensor block_positions;  // [anchors * block_size]: within the block's row
  at::Tensor labels;           // [anchors, drafts]: the tokens after each anchor
};

/// Tables on the host that hold only padding.
BatchTables blank_tables(const BatchShape& shape);

/// Tables of exactly the size needed, on `device`.
BatchTables make_tables(const PackedRows& rows, std::span<const int32_t> anchor_indices, int64_t block_size,
                        int32_t mask_token, at::Device device, bool shifted = false);

}  // namespace blockdraft
