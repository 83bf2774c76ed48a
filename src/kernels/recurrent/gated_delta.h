// The chunked gated delta rule, in three kernels. For a chunk whose tokens are the rows of Q, K and V, entered with
// the state S:
//   U = T (V - from_start K S)     O = from_start Q S + P U     S' = from_start[last] S + K^T to_end U
// Chunks are cut from the packed tokens with no regard for rows. The start of a row acts as a decay to zero, so no
// chunk is padded and no table of chunks is needed.
#pragma once

#include "kernels/gemm/quantise.h"

namespace blockdraft::kernels {

constexpr int kDeltaChunk = 64;
constexpr int kDeltaHeadSize = 128;  // of keys and of values
constexpr int kDeltaConvTaps = 4;
constexpr int kMaxDeltaGroup = 4;  // value heads for each key head

constexpr int kChunkKeysBytes = 32768;
constexpr int kChunkMixingBytes = 10752;

/// What the first two kernels share.
struct DeltaChunks {
  const Bf16* qkv;
  int qkv_stride;
  const float* conv;  // [4, channels]
  // Written by the first kernel and read by the second; gated_delta.cuh has the layouts.
  uint8_t* keys;    // [chunks, key_heads, kChunkKeysBytes]
  uint8_t* mixing;  // [chunks, value_heads, kChunkMixingBytes]
  int tokens;
  int key_heads;
  int value_heads;
};

/// What needs neither the state nor the values: Q and K (convolution, SiLU, unit length), the gates, T and P.
struct DeltaPrepare {
  DeltaChunks chunks;
  const Bf16* a;
  int64_t a_stride;
  const Bf16* b;
  int64_t b_stride;
  const float* decay_rate;
  const float* dt_bias;
  const int32_t* positions;
};
void run(const DeltaPrepare& arguments, Stream stream);

/// Convolves the values, and carries each row's state through its chunks.
struct DeltaScan {
  DeltaChunks chunks;
  const int32_t* row_bounds;
  int rows;
  Bf16* out;                 // O, [tokens, value_heads, 128]
  float* final_states;       // optional: [any, value_heads, 128, 128]
  const int32_t* sequences;  // the index of each row in final_states, or negative
  bool resumes;              // each row starts from its entry of final_states; see ops::CarriedStates
  bool hopper;
};
void run(const DeltaScan& arguments, Stream stream);

/// gain * rmsnorm(x) * silu(z) over each head.
struct GatedNorm {
  const Bf16* x;          // [any, heads, 128]
  const int64_t* picked;  // optional, [tokens]: the row of x that each token takes, or negative for zeros
  const Bf16* z;
  int64_t z_stride;
  const float* gain;
  float eps;
  int tokens;
  int heads;
  Bf16* out;                // [tokens, heads, 128], which may be x unless rows are picked
  QuantisedRows quantised;  // in place of `out`
};
void run(const GatedNorm& arguments, Stream stream);

}  // namespace blockdraft::kernels
