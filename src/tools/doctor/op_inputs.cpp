#include "tools/doctor/op_inputs.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Functions.h>

#include "ops/decode/draft_tree.h"

namespace blockdraft::doctor {

OpInputs::OpInputs(const ops::Backend& backend)
    : options_(backend.tensor_options()), generator_(at::detail::createCPUGenerator(1)) {}

Tensor OpInputs::normal(at::IntArrayRef sizes, double deviation) {
  return at::randn(sizes, generator_).mul_(deviation).to(at::kBFloat16).to(options_);
}

Tensor OpInputs::whole(at::IntArrayRef sizes, int64_t limit) {
  return at::randint(-limit, limit + 1, sizes, generator_).to(options_);
}

Tensor OpInputs::floats(at::IntArrayRef sizes, double deviation) {
  return at::randn(sizes, generator_).mul_(deviation).to(options_.device());
}

Tensor OpInputs::indices(at::IntArrayRef sizes, int64_t bound) {
  return at::randint(bound, sizes, generator_, at::kInt).to(options_.device());
}

Tensor OpInputs::ints(const std::vector<int32_t>& values) const { return at::tensor(values).to(options_.device()); }

ops::Gradient OpInputs::gradient(at::IntArrayRef sizes) const {
  return {at::full(sizes, NAN, options_.dtype(at::kFloat))};
}

ops::Step OpInputs::step(int64_t width) {
  constexpr int64_t kLevels = 5;
  const at::Device device = options_.device();
  const ops::Places places{ints({1, 0}), ints({120, 5}), ints({4, 1, 3, 0, 5, 2}).view({kSequences, -1})};
  if (width == 1) return {places, ops::chain(kSequences, 1, device)};
  const ops::Tree tree = ops::grow_tree(ops::Backend(at::kCPU, {}), at::zeros({kSequences}, at::kInt),
                                        at::randn({kSequences * kLevels, 8}, generator_).mul_(3), width - 1);
  return {places, {tree.tokens.to(device), tree.depths.to(device), tree.paths.to(device)}};
}

}  // namespace blockdraft::doctor
