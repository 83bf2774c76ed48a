// The SwiGLU activation of an MLP, forward and backward, and the forward pass of the other gated activations.
#pragma once

#include "kernels/rowwise/glu.h"
#include "ops/gemm/linear.h"

namespace blockdraft::ops {

using kernels::Glu;

/// [rows, 2 * width], gate columns first -> silu(gate) * up, [rows, width].
Tensor swiglu(const Backend& backend, const Tensor& gate_up);

/// The same, for a layer whose input has this `scaling`. The kernel writes only the form that the layer will read.
Activation swiglu(const Backend& backend, const Tensor& gate_up, Scaling scaling, Glu kind = Glu::kSwiGlu);

Tensor glu_reference(const Tensor& gate_up, Glu kind);

/// Overwrites `gate_up` with its gradient. With Scaling::kRows the kernel returns that in FP8 instead.
Activation swiglu_backward(const Backend& backend, const Tensor& grad_out, const Tensor& gate_up,
                           Scaling scaling = Scaling::kNone);

}  // namespace blockdraft::ops
