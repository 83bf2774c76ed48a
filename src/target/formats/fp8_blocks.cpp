#include "target/formats/fp8_blocks.h"

#include <algorithm>

#include <ATen/ops/cat.h>

#include "base/arithmetic.h"
#include "target/families/keys.h"

namespace blockdraft {
namespace {

using kernels::kScaleBlock;

void check_config(const Config& options) {
  expect_one_of(options, "fmt", {"e4m3"});
  expect_one_of(options, "activation_scheme", {"dynamic"});
  expect_one_of(options, "weight_block_size", {Json::array({kScaleBlock, kScaleBlock})});
}

bool stores(const NamedTensors& tensors, const std::string& name) {
  return tensors.at(name).scalar_type() == at::kFloat8_e4m3fn;
}

std::vector<TensorSpec> companions(const TensorSpec& matrix) {
  std::vector<int64_t> blocks = matrix.shape;
  for (auto size = blocks.end() - 2; size != blocks.end(); ++size) *size = ceil_div(*size, kScaleBlock);
  return {{matrix.name + kFp8ScaleSuffix, blocks}};
}

Tensor dequantise(const NamedTensors& tensors, const std::string& name, at::Device device) {
  return ops::dequantise(
      {tensors.at(name).to(device), tensors.at(name + kFp8ScaleSuffix).to(device, at::kFloat), ops::Scaling::kBlocks});
}

std::optional<ops::Linear> keep(const NamedTensors& tensors, const std::vector<TensorSpec>& parts,
                                const ops::Backend& backend) {
  const auto has_whole_blocks = [&](const TensorSpec& part) {  // so that no two parts share one
    return stores(tensors, part.name) && part.shape[0] % kScaleBlock == 0 &&
           ops::fits_fp8(part.shape[0], part.shape[1], ops::Scaling::kBlocks);
  };
  if (!ops::multiplies_blocks(backend) || !std::ranges::all_of(parts, has_whole_blocks)) return {};
  const Joined joined = allocate_joined(parts, backend.tensor_options().dtype(at::kFloat8_e4m3fn));
  std::vector<Tensor> scales;
  for (size_t i = 0; i < parts.size(); ++i) {
    joined.parts[i].copy_(tensors.at(parts[i].name));
    scales.push_back(tensors.at(parts[i].name + kFp8ScaleSuffix));
  }
  return ops::Linear::from(
      {joined.whole, ops::arrange_block_scales(at::cat(scales).to(backend.device())), ops::Scaling::kBlocks});
}

constexpr Quantisation kReader{"fp8", ops::WeightFormat::kFp8Blocks, check_config, stores, companions, dequantise,
                               keep};

}  // namespace

const Quantisation& fp8_blocks() { return kReader; }

}  // namespace blockdraft
