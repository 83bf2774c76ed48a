// A micro-batch as the models read it: integer tables of fixed sizes, in one buffer that travels in one copy.
#pragma once

#include <compare>
#include <limits>
#include <span>

#include "data/packing.h"
#include "ops/attention/anchor_attention.h"
#include "ops/packing.h"

namespace blockdraft {

/// The most rows that the head computes for any piece of blocks that it takes together.
struct HeadCapacity {
  static constexpr int64_t kAll = std::numeric_limits<int32_t>::max();
  static constexpr int64_t kCounted = 0;  // each piece takes just what it needs, which waits for the device

  int64_t labels = kAll;     // of the drafter, for the slots that have one
  int64_t positions = kAll;  // of the teacher, for those that no earlier piece had

  auto operator<=>(const HeadCapacity&) const = default;
};

struct BatchShape {
  int64_t tokens = 0;
  int64_t rows = 0;  // padding takes one more
  int64_t anchors = 0;
  int64_t block_size = 1;
  bool shifted = false;  // the anchor's slot has a label too
  HeadCapacity head;

  auto operator<=>(const BatchShape&) const = default;
  int64_t drafts() const { return shifted ? block_size : block_size - 1; }
  /// The least that holds these, with one unused block if there is no anchor and one padding token if there is no row.
  static BatchShape fitting(const PackedRows& rows, int64_t anchors, int64_t block_size, bool shifted = false);
  /// In int32 elements.
  int64_t buffer_size() const;
};

/// Views of a buffer.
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
  at::Tensor block_tokens;     // [anchors * block_size]
  at::Tensor block_positions;  // [anchors * block_size]
  at::Tensor labels;           // [anchors, drafts]: the tokens after each anchor
};

/// Tables on the host that hold only padding.
BatchTables blank_tables(const BatchShape& shape);

/// Tables of exactly the size needed, on `device`.
BatchTables make_tables(const PackedRows& rows, std::span<const int32_t> anchor_indices, int64_t block_size,
                        int32_t mask_token, at::Device device, bool shifted = false);

}  // namespace blockdraft
