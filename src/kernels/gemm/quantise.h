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
  const float* common_scale;  // optional, for all the columns
  float* peaks;               // without it, [width] zeros as scratch
  Fp8* values;                // [width, padded_rows], zero from `rows` on
  float* scales;
  int64_t rows;
  int64_t padded_rows;
  int64_t width;
};
void run(const QuantiseColumns& arguments, Stream stream);

/// The factors of ops::transpose_both.
struct BalanceScales {
  const float* left_scales;  // [rows]
  const float* right_scales;
  float* left_factors;  // [rows]
  float* right_factors;
  float* common_scale;
  int64_t rows;
};
void run(const BalanceScales& arguments, Stream stream);

/// Multiplies each row of codes by its factor, and makes each column a row.
struct TransposeCodes {
  const Fp8* codes;      // [rows, width], with a width that is a multiple of 16
  const float* factors;  // [rows]
  const float* common_scale;
  Fp8* values;    // [width, padded_rows], zero from `rows` on
  float* scales;  // [width] copies of the common scale
  int64_t rows;
  int64_t padded_rows;
  int64_t width;
};
void run(const TransposeCodes& arguments, Stream stream);

}  // namespace blockdraft::kernels
