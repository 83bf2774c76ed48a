// Quantising bf16 to FP8 (e4m3). A value is its code times a scale, which maps the largest magnitude (the peak) of its
// row or block to 448.
#pragma once

#include "kernels/common/types.h"

namespace blockdraft::kernels {

constexpr float kFp8Max = 448;
constexpr float kSmallestPeak = 1e-30F;  // keeps the scale of zeros above 0
constexpr int kScaleBlock = 128;
/// A row waits in shared memory until its scale is known.
constexpr int64_t kMaxQuantisedWidth = 48 * 1024;

/// Where a kernel writes quantised rows.
struct QuantisedRows {
  Fp8* values;  // [rows, width]
  float* scales;
  /// 0 for a scale per row. Otherwise columns [128 b, 128 b + 128) have scales[b * block_stride + row].
  int64_t block_stride;
};

struct Quantise {
  const Bf16* x;  // [rows, width]
  int64_t row_stride;
  QuantisedRows out;
  int64_t rows;
  int64_t width;
};
void run(const Quantise& arguments, Stream stream);

/// Each column of x becomes a row with one scale.
struct QuantiseColumns {
  const Bf16* x;  // [rows, width]
  int64_t row_stride;
  float* peaks;  // [width] zeros, as scratch
  Fp8* values;   // [width, padded_rows], zero from `rows` on
  float* scales;
  int64_t rows;
  int64_t padded_rows;
  int64_t width;
};
void run(const QuantiseColumns& arguments, Stream stream);

}  // namespace blockdraft::kernels
