// The first half of a gated MLP whose backward pass is not needed: the gate and up projections, and the activation.
#pragma once

#include "ops/rowwise/swiglu.h"

namespace blockdraft::ops {

/// When to take the kernel that does both. Tests and benchmarks ask for it at any size.
enum class Fuse { kIfFaster, kIfPossible };

/// The same as swiglu(linear(x, gate_up), scaling, kind). In bf16 on Hopper one kernel may do both, so that the
/// projections are never written to memory.
Activation gated_linear(const Backend& backend, const Activation& x, const Linear& gate_up, Scaling scaling, Glu kind,
                        Fuse fuse = Fuse::kIfFaster);

/// Whether that kernel is faster than two, for x of [rows, depth] and a result of [rows, width].
bool gated_kernel_pays(int64_t rows, int64_t depth, int64_t width, int multiprocessors);

}  // namespace blockdraft::ops
