// The first half of a gated MLP whose backward pass is not needed: the gate and up projections, and the activation.
#pragma once

#include "ops/gemm/wide_gemm.h"
#include "ops/rowwise/swiglu.h"

namespace blockdraft::ops {

/// The same as swiglu(linear(x, gate_up), scaling, kind). In bf16 on Hopper one kernel may do both, so that the
/// projections are never written to memory.
Activation gated_linear(const Backend& backend, const Activation& x, const Linear& gate_up, Scaling scaling, Glu kind,
                        Fuse fuse = Fuse::kIfFaster);

}  // namespace blockdraft::ops
