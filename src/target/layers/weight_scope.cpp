#include "target/layers/weight_scope.h"

#include <cmath>

#include <ATen/ops/ones.h>

#include "base/error.h"

namespace blockdraft {

ops::Linear WeightScope::linear(const Outputs& outputs, int64_t inputs, bool biased, Storage storage) const {
  std::vector<TensorSpec> weights;
  std::vector<TensorSpec> biases;
  for (const auto& [module, width] : outputs) {
    weights.push_back({stem_ + module + ".weight", {width, inputs}, 0, 1 / std::sqrt(inputs)});
    biases.push_back({stem_ + module + ".bias", {width}, 0, kVectorDeviation});
  }
  ops::Linear layer = source_.read(weights, storage);
  if (biased) layer.bias = source_.read(biases, Storage::kCompute).weight;
  layer.frozen = true;
  return layer;
}

ops::Norm WeightScope::norm(const std::string& module, int64_t width, const std::string& gain) const {
  const TensorSpec spec{concat(stem_, module, ".", gain), {width}, norm_.plus_one ? 0.0 : 1.0, kVectorDeviation};
  return {.weight = source_.tensor(spec), .eps = norm_.eps, .plus_one = norm_.plus_one};
}

ops::Norm WeightScope::norm_without_gain(int64_t width) const {
  return {.weight = at::ones({width}, source_.options()), .eps = norm_.eps};
}

Tensor WeightScope::fp32(const std::string& name, std::vector<int64_t> shape, double mean, double deviation) const {
  return source_.tensor({stem_ + name, std::move(shape), mean, deviation}, Storage::kFp32);
}

}  // namespace blockdraft
