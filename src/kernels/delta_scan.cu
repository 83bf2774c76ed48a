// The columns of a state evolve independently. A warp keeps 16 of them in its accumulators, transposed, so that each
// product's result is the next one's operand and nothing passes between warps.
#include "kernels/gated_delta.cuh"

namespace blockdraft::kernels {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = 32 * kWarps;
constexpr int kBlockColumns = kWarps * kSquare;
constexpr int kBlocksPerHead = kDeltaHeadSize / kBlockColumns;
constexpr int kRowsAtOnce = 32;  // more would only add blocks for rows that are empty

using State = Accumulator<kDeltaHeadSize>;  // S^T
using ByToken = Accumulator<kDeltaChunk>;   // a column for each token

struct Stage {
  ChunkKeys keys;
  ChunkMixing mixing;
};

struct Shared {
  Stage stages[2];
  Tile<kDeltaChunk, kBlockColumns> values;  // each warp fetches and reads its own columns
};

/// A warp's columns of one row's values. Other rows' tokens read as zeros, which makes their updates zero.
struct Strip {
  Bf16* values;  // of token 0
  int stride;
  int begin;
  int end;

  __device__ Bf16* at(int chunk, int row) const {
    return values + int64_t{chunk * kDeltaChunk} * stride + row * stride;
  }
  __device__ bool holds(int token) const { return begin <= token && token < end; }
};

template <class T>
__device__ void fetch_whole(T& shared, const T& global) {
  constexpr int kPieces = sizeof(T) / sizeof(uint4);
#pragma unroll
  for (int first = 0; first < kPieces; first += kThreads) {
    const int piece = first + threadIdx.x;
    if (first + kThreads <= kPieces || piece < kPieces) {
      copy_async(reinterpret_cast<uint4*>(&shared) + piece, reinterpret_cast<const uint4*>(&global) + piece);
    }
  }
}

__device__ void fetch_values(Shared& shared, const Strip& strip, int chunk) {
  const int column = lane_index() % 2 * 8;
#pragma unroll
  for (int i = 0; i < kChunkSquares; ++i) {
    const int row = i * kSquare + lane_index() / 2;
    copy_async(shared.values.at(row, threadIdx.x / 32 * kSquare + column), strip.at(chunk, row) + column,
               strip.holds(chunk * kDeltaChunk + row));
  }
}

/// sum += a * transpose(b), both as operands A.
__device__ void multiply_squares(Square& sum, const uint32_t (&a)[4], const uint32_t (&b)[4]) {
  mma_bf16(sum.values[0], a, b[0], b[2]);
  mma_bf16(sum.values[1], a, b[1], b[3]);
}

__device__ float2 column_pair(const float* of_tokens, int i) {
  return *reinterpret_cast<const float2*>(of_tokens + ByToken::column(i, 0));
}

/// U^T
__device__ ByToken find_updates(const Stage& stage, const Operand<kDeltaHeadSize>& state,
                                const Operand<kDeltaChunk>& values) {
  ByToken surprise;
  multiply_transposed(surprise, state, stage.keys.keys);
#pragma unroll
  for (int i = 0; i < kDeltaChunk / 8; ++i) {
    const float2 decay = column_pair(stage.mixing.from_start, i);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint32_t pair = values.squares[i / 2][i % 2 * 2 + half];
      float* recalled = surprise.values[i] + 2 * half;
      recalled[0] = __uint_as_float(pair << 16) - decay.x * recalled[0];
      recalled[1] = __uint_as_float(pair & 0xffff0000U) - decay.y * recalled[1];
    }
  }
  const Operand<kDeltaChunk> operand(surprise);
  ByToken updates;
#pragma unroll
  for (int j = 0; j < kChunkSquares; ++j) {
#pragma unroll
    for (int i = j; i < kChunkSquares; ++i) {
      uint32_t t[4];
      stage.mixing.triangles.load_b_transposed(t, ChunkMixing::of_t(i, j).x, ChunkMixing::of_t(i, j).y);
      mma_bf16(updates.values[2 * i], operand.squares[j], t[0], t[1]);
      mma_bf16(updates.values[2 * i + 1], operand.squares[j], t[2], t[3]);
    }
  }
  return updates;
}

/// from_start Q S
__device__ void query_state(Square (&out)[kChunkSquares], const Stage& stage, const Operand<kDeltaHeadSize>& state) {
#pragma unroll
  for (int k = 0; k < kDeltaHeadSize / kSquare; ++k) {
#pragma unroll
    for (int i = 0; i < kChunkSquares; ++i) {
      uint32_t queries[4];
      stage.keys.queries.load_a(queries, i * kSquare, k * kSquare);
      multiply_squares(out[i], queries, state.squares[k]);
    }
  }
#pragma unroll
  for (int i = 0; i < kChunkSquares; ++i) {
#pragma unroll
    for (int e = 0; e < 8; ++e)
      out[i].values[e / 4][e % 4] *= stage.mixing.from_start[i * kSquare + Square::row(e % 4)];
  }
}

/// out += P U
__device__ void query_updates(Square (&out)[kChunkSquares], const Stage& stage, const Operand<kDeltaChunk>& updates) {
#pragma unroll
  for (int j = 0; j < kChunkSquares; ++j) {
#pragma unroll
    for (int i = j; i < kChunkSquares; ++i) {
      uint32_t p[4];
      stage.mixing.triangles.load_a(p, ChunkMixing::of_p(i, j).x, ChunkMixing::of_p(i, j).y);
      multiply_squares(out[i], p, updates.squares[j]);
    }
  }
}

/// Moves the state to the chunk's token `last`.
__device__ void advance(State& state, const Stage& stage, ByToken updates, int last) {
  const float kept = stage.mixing.from_start[last];
#pragma unroll
  for (int e = 0; e < kDeltaHeadSize / 2; ++e) state.values[e / 4][e % 4] *= kept;
#pragma unroll
  for (int i = 0; i < kDeltaChunk / 8; ++i) {
    const float2 decay = column_pair(stage.mixing.to_end, i);
#pragma unroll
    for (int e = 0; e < 4; ++e) updates.values[i][e] *= e % 2 == 0 ? decay.x : decay.y;
  }
  multiply(state, Operand<kDeltaChunk>(updates), stage.keys.keys);
}

__device__ State scan_row(const DeltaChunks& chunks, int head, const Strip& strip) {
  Shared& shared = shared_memory<Shared>();
  const int key_head = head / (chunks.value_heads / chunks.key_heads);
  const auto fetch = [&](int chunk) {
    fetch_whole(shared.stages[chunk % 2].keys, keys_of(chunks, chunk, key_head));
    fetch_whole(shared.stages[chunk % 2].mixing, mixing_of(chunks, chunk, head));
    fetch_values(shared, strip, chunk);
    commit_copies();
  };
  const int last_chunk = (strip.end - 1) / kDeltaChunk;
  State state;
  fetch(strip.begin / kDeltaChunk);
  for (int chunk = strip.begin / kDeltaChunk; chunk <= last_chunk; ++chunk) {
    wait_for_copies();
    __syncthreads();
    Operand<kDeltaChunk> values;  // V^T
#pragma unroll
    for (int i = 0; i < kChunkSquares; ++i)
      shared.values.load_a_transposed(values.squares[i], i * kSquare, threadIdx.x / 32 * kSquare);
    __syncwarp();
    if (chunk < last_chunk) fetch(chunk + 1);

    const Stage& stage = shared.stages[chunk % 2];
    const Operand<kDeltaHeadSize> entering(state);
    const ByToken updates = find_updates(stage, entering, values);
    Square out[kChunkSquares];
    query_state(out, stage, entering);
    query_updates(out, stage, Operand<kDeltaChunk>(updates));
    advance(state, stage, updates, min(strip.end - chunk * kDeltaChunk, kDeltaChunk) - 1);
#pragma unroll
    for (int i = 0; i < kChunkSquares; ++i) {
      const int first = chunk * kDeltaChunk + i * kSquare;
      store_rows(out[i], strip.begin - first, strip.end - first,
                 [&](int row) { return strip.at(chunk, i * kSquare + row); });
    }
  }
  __syncthreads();  // before the next row's fetch
  return state;
}

__global__ void __launch_bounds__(kThreads) delta_scan(const __grid_constant__ DeltaScan args) {
  const int head = blockIdx.x / kBlocksPerHead;
  const int column = blockIdx.x % kBlocksPerHead * kBlockColumns + threadIdx.x / 32 * kSquare;
  for (int row = blockIdx.y; row < args.rows; row += gridDim.y) {
    const Strip strip{values_of(args.chunks, 0, head) + column, args.chunks.value_heads * kDeltaHeadSize,
                      args.row_bounds[row], args.row_bounds[row + 1]};
    if (strip.begin == strip.end) continue;
    const State state = scan_row(args.chunks, head, strip);
    const int64_t slot = args.final_states ? args.slots[row] : -1;
    if (slot < 0) continue;
    float* kept =
        args.final_states + (slot * args.chunks.value_heads + head) * kDeltaHeadSize * kDeltaHeadSize + column;
#pragma unroll
    for (int e = 0; e < kDeltaHeadSize / 2; ++e) {
      kept[State::column(e / 4, e % 4) * kDeltaHeadSize + State::row(e % 4)] = state.values[e / 4][e % 4];
    }
  }
}

}  // namespace

void run(const DeltaScan& arguments, Stream stream) {
  static_assert(sizeof(Shared) <= kPortableSharedBytes);
  const dim3 grid(arguments.chunks.value_heads * kBlocksPerHead, min(arguments.rows, kRowsAtOnce));
  launch(delta_scan, grid, kThreads, sizeof(Shared), stream, arguments);
}

}  // namespace blockdraft::kernels
