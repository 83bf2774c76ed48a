// How the attention ops hand [tokens, heads, d] to their kernels.
#pragma once

#include <bit>

#include "kernels/attention/heads.h"
#include "ops/attention/algorithms.h"
#include "ops/launch.h"

namespace blockdraft::ops {

inline bool has_aligned_tokens(const Tensor& x) {
  return (std::bit_cast<int64_t>(x.data_ptr()) | x.stride(0) * x.element_size()) % 16 == 0;
}

inline kernels::AttentionOptions kernel_options(const Backend& backend, AttentionAlgorithm algorithm) {
  return {.hopper = backend.may_use_hopper(),
          .narrow_tiles = algorithm == AttentionAlgorithm::kNarrowTiles,
          .multiprocessors = backend.info().multiprocessors};
}

template <class T>
kernels::Heads<T> heads_of(const Tensor& x) {
  return {strided(x), x.stride(0)};
}

}  // namespace blockdraft::ops
