// Estimates factors [rows, V] times a weight [V, H] from a few of each row's V terms, with no bias.
//
// A row's magnitudes are laid end to end, and `count` evenly spaced points pick the terms that they fall on. A term as
// large as the spacing is always picked, and keeps its factor. A smaller one is picked with a probability of its
// magnitude over the spacing, and so takes the spacing as its magnitude. The points are shifted by a hash of the row's
// index and total, so the same factors always give the same sample.
#pragma once

#include "kernels/loss/terms.h"
#include "ops/backend.h"

namespace blockdraft::ops {

struct Terms {
  Tensor tokens;   // [rows, count] int32
  Tensor factors;  // [rows, count] fp32; 0 where a token repeats
};

/// The kernel lays the magnitudes out in another order than the reference, so it picks others.
Terms sample_terms(const Backend& backend, const Tensor& factors, int64_t count);

/// -> [rows, H]
Tensor sum_terms(const Backend& backend, const Terms& terms, const Tensor& weight);

/// For an op that samples terms itself: their memory, and the pointers that a kernel takes.
Terms allocate_terms(const Tensor& factors, int64_t count);
kernels::Terms kernel_terms(const Terms& terms);

}  // namespace blockdraft::ops
