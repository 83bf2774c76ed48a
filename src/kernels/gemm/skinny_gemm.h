// The skinny GEMM: a few rows times a large weight, as in decoding, where reading the weight takes all the time.
#pragma once

#include "kernels/common/types.h"

namespace blockdraft::kernels {

constexpr int64_t kMaxSkinnyRows = 16;
constexpr int64_t kSkinnyDepthMultiple = 64;

struct SkinnyGemm {
  const Bf16* x;  // [rows, depth]
  int64_t x_stride;
  const Bf16* weight;  // [columns, depth]; null if the weight is in `codes`
  const Fp8* codes;
  const float* scales;   // of the codes
  int64_t scale_stride;  // between rows of 128 x 128 blocks; 0 for a scale per column
  const Bf16* bias;      // optional
  Bf16* out;             // [rows, columns]
  int64_t out_stride;
  int rows;
  int columns;
  int depth;
  bool weight_is_frozen;     // no kernel in flight writes it
  bool ample_shared_memory;  // a thread block may have as much as on Hopper
  int multiprocessors;
};
void run(const SkinnyGemm& arguments, Stream stream);

}  // namespace blockdraft::kernels
