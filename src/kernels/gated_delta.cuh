// What passes between the delta rule's kernels. It lies in global memory just as it does in shared memory.
#pragma once

#include "kernels/gated_delta.h"
#include "kernels/square.cuh"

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

__device__ inline Bf16* values_of(const DeltaChunks& chunks, int64_t token, int value_head) {
  return chunks.values + (token * chunks.value_heads + value_head) * kDeltaHeadSize;
}

}  // namespace blockdraft::kernels
