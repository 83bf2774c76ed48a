// Choosing tokens from logits [rows, V], which may have any row stride. Among equals the lowest token comes first.
#pragma once

#include "kernels/decode/sampling.h"
#include "ops/backend.h"

namespace blockdraft::ops {

using kernels::kMaxCandidates;

/// Applied in this order. A token that ties with the last one inside a limit is inside it too.
struct Sampling {
  double temperature = 0;  // 0 is greedy
  int64_t top_k = 0;       // 0 for no limit
  double top_p = 1;
  uint64_t seed = 0;

  /// The entry of `keys` that `sample` takes for the sequence with this `key`; it mixes in the seed.
  int64_t key_for(uint64_t key) const;
};

/// -> [rows] int32. Sequences have equal shares of the rows, and keys [sequences] int64. A row's randomness depends
/// only on its key and its entry of positions [rows] int32, so it is the same however the text was reached.
Tensor sample(const Backend& backend, const Tensor& logits, const Sampling& sampling, const Tensor& keys,
              const Tensor& positions);

/// -> [rows] int32.
Tensor greedy(const Backend& backend, const Tensor& logits);

/// Each [rows, count], the likeliest first.
struct Candidates {
  Tensor tokens;     // int32
  Tensor log_probs;  // fp32, under the softmax of the whole row
};
Candidates likeliest(const Backend& backend, const Tensor& logits, int64_t count);

}  // namespace blockdraft::ops
