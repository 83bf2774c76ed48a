#include "target/formats/fp8_blocks.h"

#include <algorithm>

#include <ATen/ops/cat.h>

namespace blockdraft {
namespace {

/// Its blocks are whole, so that no two parts share one.
bool can_stay(const QuantisedMatrix* matrix) {
  if (matrix == nullptr || matrix->block != kFp8Block || !matrix->scales.is_floating_point()) return false;
  const Tensor& codes = matrix->codes.words;
  return codes.scalar_type() == at::kFloat8_e4m3fn && codes.size(0) % kFp8Block.rows == 0 &&
         ops::fits_fp8(codes.size(0), codes.size(1), ops::Scaling::kBlocks);
}

}  // namespace

std::optional<ops::Linear> keep_fp8_blocks(const std::vector<TensorSpec>& parts,
                                           const std::vector<const QuantisedMatrix*>& matrices,
                                           const ops::Backend& backend) {
  if (!std::ranges::all_of(matrices, can_stay) || !ops::multiplies_blocks(backend)) return {};
  const Joined joined = allocate_joined(parts, backend.tensor_options().dtype(at::kFloat8_e4m3fn));
  std::vector<Tensor> scales;
  for (size_t i = 0; i < parts.size(); ++i) {
    joined.parts[i].copy_(matrices[i]->codes.words);
    scales.push_back(matrices[i]->scales);
  }
  return ops::Linear::from(
      {joined.whole, ops::arrange_block_scales(at::cat(scales).to(backend.device())), ops::Scaling::kBlocks});
}

}  // namespace blockdraft
