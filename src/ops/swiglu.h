#pragma once

#include "ops/backend.h"

namespace blockdraft::ops {

/// [rows, 2 * width], gate columns first -> silu(gate) * up, [rows, width].
Tensor swiglu(const Backend& backend, const Tensor& gate_up);

/// Overwrites `gate_up` with its gradient.
void swiglu_backward(const Backend& backend, const Tensor& grad_out, const Tensor& gate_up);

}  // namespace blockdraft::ops
