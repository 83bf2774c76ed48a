#include "target/formats/quantised_matrix.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/tensor.h>

#include "base/arithmetic.h"
#include "ops/gemm/four_bits.h"

namespace blockdraft {
namespace {

using at::Tensor;

constexpr int64_t kRowsAtOnce = 1024;  // a multiple of the codes in any word

/// The block of each of the indices [first, end).
Tensor blocks_of(int64_t first, int64_t end, int64_t block, at::Device device) {
  return at::arange(first, end, at::device(device).dtype(at::kLong)).div(block, "floor");
}

}  // namespace

Tensor Codes::unpack(int64_t first, int64_t rows, int64_t columns, at::Device device) const {
  const int64_t rows_per_word = dim == 0 ? per_word() : 1;
  Tensor values = words.slice(0, first / rows_per_word, ceil_div(first + rows, rows_per_word)).to(device);
  if (packing == kNone) return values.to(at::kFloat, /*non_blocking=*/false, /*copy=*/true);

  const Tensor places = packing == kAwq ? at::tensor({0, 4, 1, 5, 2, 6, 3, 7}) : at::arange(per_word());
  const Tensor shifts = (places * bits).to(values.options());
  values = values.unsqueeze(dim + 1).bitwise_right_shift(dim == 0 ? shifts.unsqueeze(1) : shifts);
  values = values.bitwise_and_((1 << bits) - 1).flatten(dim, dim + 1);
  values = values.narrow(0, 0, rows).narrow(1, 0, columns);
  return packing == kFloats4Bit ? ops::decode_e2m1(values) : values.to(at::kFloat).sub_(offset);
}

void QuantisedMatrix::dequantise_into(const Tensor& out) const {
  const at::Device device = out.device();
  const int64_t columns = out.size(1);
  const Tensor factors = ops::decode_scales(scales.to(device)) * factor;
  const Tensor origins = zeros.words.defined() ? zeros.unpack(0, scales.size(0), scales.size(1), device) : Tensor();
  const Tensor across = groups.defined() ? groups.to(device, at::kLong) : blocks_of(0, columns, block.columns, device);

  for (int64_t first = 0; first < out.size(0); first += kRowsAtOnce) {
    const Tensor rows = out.slice(0, first, first + kRowsAtOnce);
    const Tensor down = blocks_of(first, first + rows.size(0), block.rows, device);
    const auto spread = [&](const Tensor& of_blocks) {
      return of_blocks.index_select(0, down).index_select(1, across);
    };
    const Tensor values = codes.unpack(first, rows.size(0), columns, device);
    if (origins.defined()) values.sub_(spread(origins));
    rows.copy_(values.mul_(spread(factors)));
  }
}

}  // namespace blockdraft
