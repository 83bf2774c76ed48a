// RMSNorm over the last dimension in plain ATen, shared by the reference implementations of several ops.
#pragma once

#include "ops/rowwise/norm.h"

namespace blockdraft::ops::reference {

/// Rounded to the dtype of x.
Tensor rms_norm(const Tensor& x, const Norm& norm);

/// The gradient of x in fp32.
Tensor rms_norm_backward(const Tensor& grad_out, const Tensor& x, const Norm& norm, Gradient& weight);

}  // namespace blockdraft::ops::reference
