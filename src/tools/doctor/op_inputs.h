// Random inputs of ops. They are drawn on the host from a fixed seed, so that every backend gets the same values.
#pragma once

#include <ATen/core/Generator.h>

#include "ops/decode/step.h"
#include "ops/gradient.h"

namespace blockdraft::doctor {

using at::Tensor;

class OpInputs {
 public:
  static constexpr int64_t kSequences = 2;
  static constexpr int64_t kPages = 6;

  explicit OpInputs(const ops::Backend& backend);

  /// In the backend's dtype. bf16 holds them exactly.
  Tensor normal(at::IntArrayRef sizes, double deviation = 1);
  /// Whole numbers from -limit to limit, in the backend's dtype. Their small sums are exact, so ties break alike.
  Tensor whole(at::IntArrayRef sizes, int64_t limit);
  /// In fp32.
  Tensor floats(at::IntArrayRef sizes, double deviation = 1);
  /// In int32, from 0 to below `bound`.
  Tensor indices(at::IntArrayRef sizes, int64_t bound);
  Tensor ints(const std::vector<int32_t>& values) const;
  /// Full of NaN, since the first contribution must overwrite it.
  ops::Gradient gradient(at::IntArrayRef sizes) const;
  /// `kSequences` sequences that share `kPages` pages, each with a tree of `width` nodes.
  ops::Step step(int64_t width);

 private:
  at::TensorOptions options_;
  at::Generator generator_;
};

}  // namespace blockdraft::doctor
