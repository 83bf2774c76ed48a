#include "target/formats/quantised_matrix.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/tensor.h>

#include "base/arithmetic.h"

namespace blockdraft {
namespace {

using at::Tensor;

constexpr int64_t kRowsAtOnce = 1024;  // a multiple of the codes in any word

Tensor decode_e2m1(const Tensor& codes) {
  const Tensor magnitudes = at::tensor({0.0F, 0.5F, 1.0F, 1.5F, 2.0F, 3.0F, 4.0F, 6.0F});
  const Tensor table = at::cat({magnitudes, -magnitudes}).to(codes.device());
  return table.index_select(0, codes.flatten().to(at::kInt)).view(codes.sizes());
}

/// The block [rows, columns] of the codes that starts at row `first`, in fp32.
Tensor unpack(const Codes& codes, int64_t first, int64_t rows, int64_t columns, at::Device device) {
  const int64_t rows_per_word = codes.dim == 0 ? codes.per_word() : 1;
  Tensor values = codes.words.slice(0, first / rows_per_word, ceil_div(first + rows, rows_per_word)).to(device);
  if (codes.packing == Codes::kNone) return values.to(at::kFloat, /*non_blocking=*/false, /*copy=*/true);

  const Tensor places =
      codes.packing == Codes::kAwq ? at::tensor({0, 4, 1, 5, 2, 6, 3, 7}) : at::arange(codes.per_word());
  const Tensor shifts = (places * codes.bits).to(values.options());
  values = values.unsqueeze(codes.dim + 1).bitwise_right_shift(codes.dim == 0 ? shifts.unsqueeze(1) : shifts);
  values = values.bitwise_and_((1 << codes.bits) - 1).flatten(codes.dim, codes.dim + 1);
  values = values.narrow(0, 0, rows).narrow(1, 0, columns);
  return codes.packing == Codes::kFloats4Bit ? decode_e2m1(values) : values.to(at::kFloat).sub_(codes.offset);
}

/// The block of each of the indices [first, end).
Tensor blocks_of(int64_t first, int64_t end, int64_t block, at::Device device) {
  return at::arange(first, end, at::device(device).dtype(at::kLong)).div(block, "floor");
}

}  // namespace

void QuantisedMatrix::dequantise_into(const Tensor& out) const {
  const at::Device device = out.device();
  const int64_t columns = out.size(1);
  Tensor factors = scales.to(device).to(at::kFloat);
  if (scales.scalar_type() == at::kByte) factors = (factors - 127).exp2();
  factors = factors * factor;
  const Tensor origins = zeros.words.defined() ? unpack(zeros, 0, scales.size(0), scales.size(1), device) : Tensor();
  const Tensor across = groups.defined() ? groups.to(device, at::kLong) : blocks_of(0, columns, block.columns, device);

  for (int64_t first = 0; first < out.size(0); first += kRowsAtOnce) {
    const Tensor rows = out.slice(0, first, first + kRowsAtOnce);
    const Tensor down = blocks_of(first, first + rows.size(0), block.rows, device);
    const auto spread = [&](const Tensor& of_blocks) {
      return of_blocks.index_select(0, down).index_select(1, across);
    };
    const Tensor values = unpack(codes, first, rows.size(0), columns, device);
    if (origins.defined()) values.sub_(spread(origins));
    rows.copy_(values.mul_(spread(factors)));
  }
}

}  // namespace blockdraft
