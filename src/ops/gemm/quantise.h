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

/// One side of a matrix product.
struct Operand {
  Tensor values;  // [rows, width]
  Tensor scales;  // only in FP8

  Scaling scaling() const {
    if (!scales.defined()) return Scaling::kNone;
    return scales.dim() == 1 ? Scaling::kRows : Scaling::kBlocks;
  }
};

/// Whether a matrix of this shape can be the weight of an FP8 product.
bool fits_fp8(int64_t rows, int64_t width, Scaling scaling = Scaling::kRows);

/// Whether the device multiplies block-scaled matrices, in which FP8 checkpoints are stored.
bool multiplies_blocks(const Backend& backend);

/// x may have any row stride. With kBlocks it is taken for activations.
Operand quantise(const Backend& backend, const Tensor& x, Scaling scaling = Scaling::kRows);

/// The transpose of x with a scale for each of its rows, which zeros pad to a multiple of 16 values.
Operand quantise_transposed(const Backend& backend, const Tensor& x);

/// In fp32.
Tensor widen(const Operand& factor);

/// A weight's 128 x 128 block scales, laid out as products read them.
Tensor arrange_block_scales(const Tensor& scales);

/// For ops that quantise their result: room for it, which is undefined with kNone, and how a kernel addresses it.
Operand allocate_quantised(const Backend& backend, int64_t rows, int64_t width, Scaling scaling);
kernels::QuantisedRows destination_of(const Operand& factor);

}  // namespace blockdraft::ops
