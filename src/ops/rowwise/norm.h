// Residual add with RMSNorm.
#pragma once

#include "kernels/rowwise/norm.h"
#include "ops/gemm/linear.h"

namespace blockdraft::ops {

struct Norm {
  Tensor weight;  // [width]
  double eps = 1e-6;
  bool plus_one = false;  // the gain is 1 + weight, applied before rounding
};

struct Normed {
  Tensor sum;  // x + update; x itself if there is no update
  Tensor out;
  Operand quantised;  // `out` again, if asked for

  Activation activation() const { return {out, quantised}; }
};

/// x and the optional update are [rows, width]. With `only_quantised` and a scaling, `out` may be left undefined.
Normed add_rms_norm(const Backend& backend, const Tensor& x, const Tensor& update, const Norm& norm,
                    Scaling scaling = Scaling::kNone, bool only_quantised = false);

/// The gradient of x and of update alike, from those of `out` and, optionally, of `sum`.
Tensor add_rms_norm_backward(const Backend& backend, const Tensor& grad_out, const Tensor& grad_sum, const Tensor& sum,
                             const Norm& norm, Gradient& weight);

kernels::Gain kernel_gain(const Norm& norm);

}  // namespace blockdraft::ops
