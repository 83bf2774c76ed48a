// The layout of a prepared chunk, and the convolution, which the delta rule's kernels share. A chunk has the same
// layout in global and in shared memory, so loading it is a plain copy.
#pragma once

#include "kernels/common/activation.cuh"
#include "kernels/common/square.cuh"
#include "kernels/common/vector.cuh"
#include "kernels/recurrent/gated_delta.h"

namespace blockdraft::kernels {

constexpr int kChunkSquares = kDeltaChunk / kSquare;

struct ChunkKeys {
  Tile<kDeltaChunk, kDeltaHeadSize> queries;
  Tile<kDeltaChunk, kDeltaHeadSize> keys;
};
static_assert(sizeof(ChunkKeys) == kChunkKeysBytes);

/// With D[i, j] the decay from token j to token i, which is 0 between rows and for j > i:
///   P = Q K^T * D     T = (I + beta K K^T * D below the diagonal)^-1 beta
struct ChunkMixing {
  /// Both are lower triangular. Their squares are stacked, with T's order turned by 180 degrees to fit above P.
  Tile<kDeltaChunk + kSquare, kDeltaChunk> triangles;
  float from_start[kDeltaChunk];  // the decay of the entering state at each token
  float to_end[kDeltaChunk];      // from each token to the last of its row in this chunk

  /// Where square (i, j <= i) begins in `triangles`, as row and column.
  __device__ static int2 of_p(int i, int j) { return {(i + 1) * kSquare, j * kSquare}; }
  __device__ static int2 of_t(int i, int j) {
    return {(kChunkSquares - 1 - i) * kSquare, (kChunkSquares - 1 - j) * kSquare};
  }
};
static_assert(sizeof(ChunkMixing) == kChunkMixingBytes);

__device__ inline ChunkKeys& keys_of(const DeltaChunks& chunks, int64_t chunk, int key_head) {
  return reinterpret_cast<ChunkKeys*>(chunks.keys)[chunk * chunks.key_heads + key_head];
}

__device__ inline ChunkMixing& mixing_of(const DeltaChunks& chunks, int64_t chunk, int value_head) {
  return reinterpret_cast<ChunkMixing*>(chunks.mixing)[chunk * chunks.value_heads + value_head];
}

constexpr int kConvHistory = kDeltaConvTaps - 1;

/// A thread's eight channels of qkv, for `Tokens` tokens and for those that their convolution reaches back to.
template <int Tokens>
struct ConvInputs {
  Packed tokens[kConvHistory + Tokens];

  /// Tokens outside [begin, end) read as zeros.
  __device__ ConvInputs(const DeltaChunks& chunks, int channel, int first, int begin, int end) {
    const Bf16* source = chunks.qkv + int64_t{first} * chunks.qkv_stride + channel;
#pragma unroll
    for (int i = -kConvHistory; i < Tokens; ++i) {
      const bool inside = begin <= first + i && first + i < end;
      tokens[kConvHistory + i] = inside ? load_packed(source + i * chunks.qkv_stride) : Packed{};
    }
  }
};

class Convolution {
 public:
  __device__ Convolution(const DeltaChunks& chunks, int channel) {
    const int channels = (2 * chunks.key_heads + chunks.value_heads) * kDeltaHeadSize;
#pragma unroll
    for (int tap = 0; tap < kDeltaConvTaps; ++tap) weights_[tap] = load(chunks.conv + tap * channels + channel);
  }

  /// With SiLU, for token i of the inputs. It sees at most `position` earlier tokens.
  template <int Tokens>
  __device__ Floats at(const ConvInputs<Tokens>& inputs, int i, int position = kConvHistory) const {
    Floats sum = each([&](int j) { return weights_[kConvHistory][j] * to_floats(inputs.tokens[i + kConvHistory])[j]; });
#pragma unroll
    for (int tap = 0; tap < kConvHistory; ++tap) {
      const Floats input = to_floats(inputs.tokens[i + tap]);
      if (kConvHistory - tap <= position) sum = each([&](int j) { return sum[j] + weights_[tap][j] * input[j]; });
    }
    return each([&](int j) { return fast_silu(sum[j]); });
  }

 private:
  Floats weights_[kDeltaConvTaps];
};

}  // namespace blockdraft::kernels
