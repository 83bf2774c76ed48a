// The SwiGLU activation of an MLP, forward and backward.
#pragma once

#include "ops/gemm/linear.h"

namespace blockdraft::ops {

/// [rows, 2 * width], gate columns first -> silu(gate) * up, [rows, width].
Tensor swiglu(const Backend& backend, const Tensor& gate_up);

/// The same, for a layer whose input has this `scaling`. The kernel writes only the form that the layer will read.
Activation swiglu(const Backend& backend, const Tensor& gate_up, Scaling scaling);

/// Overwrites `gate_up` with its gradient.
void swiglu_backward(const Backend& backend, const Tensor& grad_out, const Tensor& gate_up);

}  // namespace blockdraft::ops
