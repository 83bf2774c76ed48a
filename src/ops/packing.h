// Several rows of tokens packed end to end into one batch of fixed shape.
#pragma once

#include <vector>

#include <ATen/core/Tensor.h>

namespace blockdraft::ops {

/// Rows laid end to end. Every token belongs to a row, so the padding is a row too. The host knows only the shapes, so
/// a captured graph can be launched on another packing.
struct Packing {
  at::Tensor positions;   // [tokens] int32, from 0 in each row
  at::Tensor row_bounds;  // [row capacity + 1] int32: row i is [bounds[i], bounds[i + 1]); unused rows are empty
};

/// One row for each of `lengths`, which may be 0.
Packing packing_of(const std::vector<int64_t>& lengths, at::Device device);

struct RowSpan {
  int64_t index = 0;
  int64_t begin = 0;
  int64_t end = 0;

  at::Tensor of(const at::Tensor& tokens) const { return tokens.slice(0, begin, end); }
};

/// The rows that are not empty. It waits for the device, so only reference implementations may call it.
std::vector<RowSpan> rows_on_host(const Packing& packing);

}  // namespace blockdraft::ops
