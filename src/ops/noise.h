// Made-up inputs for timing kernels. They use no random generator, so tuning changes no run's random numbers.
#pragma once

#include <ATen/ops/arange.h>
#include <c10/util/accumulate.h>

#include "base/arithmetic.h"

namespace blockdraft::ops {

/// Irregular values between -1 and 1.
inline at::Tensor noise(at::IntArrayRef sizes, const at::TensorOptions& options) {
  constexpr int64_t kPeriod = 10007;
  const int64_t count = c10::multiply_integers(sizes);
  const at::Tensor period = at::arange(kPeriod, options.dtype(at::kFloat)).square_().sin_().to(options.dtype());
  return period.repeat({ceil_div(count, kPeriod)}).narrow(0, 0, count).view(sizes);
}

}  // namespace blockdraft::ops
