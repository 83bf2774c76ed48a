// Helpers for ops whose kernels load and store vectors of eight values (16 bytes of bf16).
#pragma once

#include <algorithm>

#include "kernels/rowwise/column_sums.h"
#include "ops/gradient.h"
#include "ops/launch.h"

namespace blockdraft::ops {

/// Whether the last dimension consists of aligned runs of eight. An undefined tensor passes.
inline bool in_vectors(const Tensor& tensor) {
  if (!tensor.defined()) return true;
  const auto whole = [](int64_t count) { return count % 8 == 0; };
  return tensor.stride(-1) == 1 && whole(tensor.size(-1)) && whole(tensor.storage_offset()) &&
         std::ranges::all_of(tensor.strides().slice(0, tensor.dim() - 1), whole);
}

template <class... Tensors>
bool in_dense_vectors(const Tensors&... tensors) {
  return ((in_vectors(tensors) && (!tensors.defined() || tensors.is_contiguous())) && ...);
}

/// The number of thread blocks for a kernel that loops over `work` items: at most `per_multiprocessor` on each.
inline int64_t resident_blocks(const Backend& backend, int64_t per_multiprocessor, int64_t work) {
  return std::clamp<int64_t>(work, 1, std::max(backend.info().multiprocessors, 1) * per_multiprocessor);
}

/// Adds up the thread blocks' partial sums, [blocks, width] fp32, into `gradient`.
inline void add_shares(const Backend& backend, const Tensor& shares, Gradient& gradient) {
  TORCH_CHECK(gradient.sum.numel() == shares.size(1));
  launch(backend, kernels::ColumnSums{.partials = dense(shares),
                                      .sums = dense(gradient.sum),
                                      .rows = shares.size(0),
                                      .width = shares.size(1),
                                      .accumulate = gradient.begin_contribution()});
}

}  // namespace blockdraft::ops
