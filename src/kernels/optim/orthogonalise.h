// The arguments of the kernels between the GEMMs of an orthogonalisation. Each takes a batch of matrices of one shape,
// whose rows consist of aligned vectors of eight values.
#pragma once

#include <array>

#include "kernels/common/types.h"

struct __half;  // NOLINT(bugprone-reserved-identifier): CUDA's name

namespace blockdraft::kernels {

using Fp16 = __half;

constexpr int kMaxOrthogonalisedBatch = 16;
constexpr int kMaxNormPartials = 256;
constexpr int kMirrorTile = 64;

/// Matrices that lie anywhere.
using MatrixPointers = std::array<float*, kMaxOrthogonalisedBatch>;

/// stack[i] = matrices[i] * norm / max(|matrices[i]|, least_norm), in the Frobenius norm.
struct StackNormalised {
  MatrixPointers matrices;  // each [size]
  Fp16* stack;              // [batch, size]
  float* partials;          // [batch, kMaxNormPartials]: scratch
  float norm;
  float least_norm;
  int batch;
  int64_t size;
};
void run(const StackNormalised& arguments, Stream stream);

/// Multiplies gram[i] by norm / max(|gram[i]|, least_norm), and stack[i] by the square root of that.
struct NormaliseByGram {
  Fp16* gram;       // [batch, gram_size]
  Fp16* stack;      // [batch, size]
  float* partials;  // [batch, kMaxNormPartials]: scratch
  float norm;
  float least_norm;
  int batch;
  int64_t gram_size;
  int64_t size;
};
void run(const NormaliseByGram& arguments, Stream stream);

/// Fills what lies left of the diagonal blocks with the transpose of what lies above them.
struct MirrorBlocks {
  Fp16* squares;  // [batch, order, order]
  int batch;
  int order;
  int block;  // a multiple of kMirrorTile
};
void run(const MirrorBlocks& arguments, Stream stream);

/// matrices[i] = stack[i] * factor.
struct Unstack {
  const Fp16* stack;        // [batch, size]
  MatrixPointers matrices;  // each [size]
  float factor;
  int batch;
  int64_t size;
};
void run(const Unstack& arguments, Stream stream);

}  // namespace blockdraft::kernels
