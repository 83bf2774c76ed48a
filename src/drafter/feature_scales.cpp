#include "drafter/feature_scales.h"

#include <ATen/ops/ones.h>
#include <ATen/ops/tensor.h>

namespace blockdraft {
namespace {

constexpr int kLargestExponent = 10;  // so that a channel that is nearly unused in the sample cannot take over

}  // namespace

FeatureScales FeatureScales::equalising(const Tensor& mean_squares) {
  const Tensor log_sizes = mean_squares.log2().div(2);
  const Tensor known = log_sizes.isfinite();
  const Tensor typical = log_sizes.masked_select(known).mean();
  const Tensor exponents =
      typical.sub(log_sizes).where(known, 0).round().clamp(-kLargestExponent, kLargestExponent).to(at::kInt);
  return FeatureScales({exponents.const_data_ptr<int>(), exponents.const_data_ptr<int>() + exponents.numel()});
}

Tensor FeatureScales::multipliers(int64_t width, at::TensorOptions options) const {
  const Tensor all = at::ones({width}, at::kFloat);
  all.narrow(0, 0, std::ssize(exponents_)).copy_(at::tensor(exponents_).exp2());
  return all.to(options);
}

void FeatureScales::fold_into(const DrafterConfig& config, const Buckets& weights) const {
  const Tensor fc = view_weights(config, weights).fc;
  fc.mul_(multipliers(fc.size(1), fc.options()));
}

void FeatureScales::unfold_from(const DrafterConfig& config, const Buckets& weights) const {
  const Tensor fc = view_weights(config, weights).fc;
  fc.div_(multipliers(fc.size(1), fc.options()));
}

}  // namespace blockdraft
