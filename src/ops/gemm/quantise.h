// Matrices in FP8 (e4m3). A value is its code times an fp32 scale, which maps the largest magnitude in its group to
// 448.
#pragma once

#include "kernels/gemm/quantise.h"
#include "ops/backend.h"

namespace blockdraft::ops {

enum class Scaling {
  kNone,    // not quantised
  kRows,    // scales [rows]
  kBlocks,  // of activations, scales [rows, width / 128] with rows adjacent; of weights, [rows / 128, width / 128]
};

/// One of the two matrices that a GEMM multiplies.
struct Operand {
  Tensor values;  // [rows, width]
  Tensor scales;  // laid out as `scaling` says
  Scaling scaling = Scaling::kNone;
};

/// Whether a matrix of this shape can be the weight of an FP8 GEMM.
bool fits_fp8(int64_t rows, int64_t width, Scaling scaling = Scaling::kRows);

/// Whether the device multiplies block-scaled matrices, in which FP8 checkpoints are stored.
bool multiplies_blocks(const Backend& backend);

/// x [rows, width] may have any row stride. With kBlocks its scales are laid out as those of activations.
Operand quantise(const Backend& backend, const Tensor& x, Scaling scaling = Scaling::kRows);

/// The transpose of x, with a scale for each of its rows. Those rows are padded with zeros to a multiple of 16 values.
/// Given the `row_scales` with which x was quantised, all take the largest of those, which spares a pass over x.
Operand quantise_transposed(const Backend& backend, const Tensor& x, const Tensor& row_scales = {});

/// From two matrices with the same rows and a scale for each, the operands of left^T right, padded as above. That sum
/// runs over the rows, so their scales move into the codes. Each side takes about the square root of a row's two
/// scales, over the largest such root, so the rows that count keep their precision. `right` takes a power of two, which
/// is exact short of underflow.
std::pair<Operand, Operand> transpose_both(const Backend& backend, const Operand& left, const Operand& right);

/// The values that `operand` stands for, in fp32.
Tensor dequantise(const Operand& operand);

/// A weight's 128 x 128 block scales, copied into the padded fp32 layout that GEMMs read.
Tensor arrange_block_scales(const Tensor& scales);

/// For ops that write their result in FP8: its memory (undefined with kNone), and the pointers that a kernel takes.
Operand allocate_quantised(const Backend& backend, int64_t rows, int64_t width, Scaling scaling);
kernels::QuantisedRows destination_of(const Operand& operand);

}  // namespace blockdraft::ops
