// Laying rows end to end in micro-batches of a fixed capacity.
#pragma once

#include <vector>

#include "base/random.h"
#include "data/token_rows.h"

namespace blockdraft {

struct PackedRows {
  std::vector<int32_t> tokens;
  std::vector<uint8_t> trained;     // the loss mask
  std::vector<int32_t> bounds{0};   // row i is [bounds[i], bounds[i + 1])
  std::vector<int32_t> candidates;  // every index that can be an anchor, ascending

  void append(const Row& row);
  int64_t rows() const { return std::ssize(bounds) - 1; }
  /// The row that holds the token at `index`.
  int64_t row_of(int32_t index) const;
};

/// Groups items so that no group's lengths add up to more than `capacity`, which none may exceed alone. This is
/// best-fit packing in the order given, without sorting, so groups are nearly full and still a random mix.
std::vector<std::vector<int64_t>> group_by_length(const std::vector<int64_t>& lengths, int64_t capacity);

/// Up to `count` of the candidates, uniformly and without replacement, ascending.
std::vector<int32_t> sample_anchors(const PackedRows& rows, int64_t count, Random random);

}  // namespace blockdraft
