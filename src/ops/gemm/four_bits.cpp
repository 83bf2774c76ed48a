#include "ops/gemm/four_bits.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/tensor.h>

namespace blockdraft::ops {

Tensor decode_e2m1(const Tensor& codes) {
  const Tensor magnitudes = at::tensor({0.0F, 0.5F, 1.0F, 1.5F, 2.0F, 3.0F, 4.0F, 6.0F});
  const Tensor table = at::cat({magnitudes, -magnitudes}).to(codes.device());
  return table.index_select(0, codes.flatten().to(at::kInt)).view(codes.sizes());
}

Tensor decode_scales(const Tensor& scales) {
  return scales.scalar_type() == at::kByte ? (scales.to(at::kFloat) - 127).exp2() : scales.to(at::kFloat);
}

Linear four_bit_layer(Tensor codes, Tensor scales, Tensor zeros, Tensor row_scales) {
  const WeightFormat format{WeightFormat::kFourBits, codes.size(0), 2 * codes.size(1)};
  return {std::move(codes), {}, format, std::move(scales), std::move(zeros), std::move(row_scales)};
}

Tensor dequantise_four_bits(const Linear& layer, int64_t first, int64_t count) {
  const auto own = [&](const Tensor& rows) { return rows.narrow(0, first, count); };
  const Tensor bytes = own(layer.weight);
  const Tensor codes =
      at::stack({bytes.bitwise_and(15), bytes.bitwise_right_shift(4)}, 2).view({count, layer.scales.size(1), -1});
  const Tensor values =
      layer.zeros.defined() ? codes.to(at::kFloat) - own(layer.zeros).unsqueeze(2) : decode_e2m1(codes);
  return (values * (decode_scales(own(layer.scales)) * own(layer.row_scales).unsqueeze(1)).unsqueeze(2)).flatten(1);
}

}  // namespace blockdraft::ops
