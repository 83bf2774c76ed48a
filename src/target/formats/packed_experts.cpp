#include "target/formats/packed_experts.h"

#include <algorithm>

#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>

#include "ops/gemm/four_bits.h"

namespace blockdraft {
namespace {

bool holds_floats(const QuantisedMatrix& matrix) { return matrix.codes.packing == Codes::kFloats4Bit; }

bool can_stay(const QuantisedMatrix* matrix, int64_t columns) {
  if (matrix == nullptr || matrix->codes.bits != 4 || matrix->scales.scalar_type() == at::kDouble) return false;
  const int64_t group = matrix->block.columns;
  const bool in_order =
      !matrix->groups.defined() || matrix->groups.to(at::kLong).equal(at::arange(columns).div(group, "floor"));
  const bool is_shifted = holds_floats(*matrix) && matrix->zeros.words.defined();
  return matrix->block.rows == 1 && group % 8 == 0 && columns % group == 0 && in_order && !is_shifted;
}

/// Unsigned, with the earlier of two in the low half of a byte.
void copy_integers(const QuantisedMatrix& matrix, const Tensor& codes, const Tensor& zeros) {
  const int64_t rows = codes.size(0);
  const Tensor pairs =
      matrix.codes.unpack(0, rows, 2 * codes.size(1), codes.device()).add_(matrix.codes.offset).reshape({rows, -1, 2});
  codes.copy_(pairs.select(2, 0) + 16 * pairs.select(2, 1));
  zeros.fill_(matrix.codes.offset);
  if (matrix.zeros.words.defined()) zeros.copy_(zeros + matrix.zeros.unpack(0, rows, zeros.size(1), zeros.device()));
}

}  // namespace

std::optional<ops::Linear> keep_four_bits(const std::vector<TensorSpec>& parts,
                                          const std::vector<const QuantisedMatrix*>& matrices, at::Device device) {
  const int64_t columns = parts.front().shape[1];
  const QuantisedMatrix* first = matrices.front();
  const auto is_like_first = [&](const QuantisedMatrix* matrix) {
    return can_stay(matrix, columns) && matrix->block == first->block &&
           holds_floats(*matrix) == holds_floats(*first) && matrix->scales.dtype() == first->scales.dtype();
  };
  if (!std::ranges::all_of(matrices, is_like_first)) return {};

  const auto allocate = [&](int64_t span, at::ScalarType dtype) {
    return allocate_packed(parts, span, at::device(device).dtype(dtype));
  };
  const Joined codes = allocate(2, at::kByte);
  const Joined scales = allocate(first->block.columns, first->scales.scalar_type());
  const Joined zeros = holds_floats(*first) ? Joined() : allocate(first->block.columns, at::kByte);
  const Joined row_scales = allocate(columns, at::kFloat);
  for (size_t i = 0; i < parts.size(); ++i) {
    if (holds_floats(*first)) {
      codes.parts[i].copy_(matrices[i]->codes.words);
    } else {
      copy_integers(*matrices[i], codes.parts[i], zeros.parts[i]);
    }
    scales.parts[i].copy_(matrices[i]->scales);
    row_scales.parts[i].fill_(matrices[i]->factor);
  }
  return ops::four_bit_layer(codes.whole, scales.whole, zeros.whole, row_scales.whole.flatten());
}

}  // namespace blockdraft
