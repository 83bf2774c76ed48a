// One block takes one chunk of one key head, with the value heads that share it. Warp i owns row i of squares.
#include "kernels/activation.cuh"
#include "kernels/gated_delta.cuh"
#include "kernels/reduce.cuh"
#include "kernels/vector.cuh"

namespace blockdraft::kernels {
namespace {

constexpr int kThreads = 32 * kChunkSquares;
constexpr int kHeadLanes = kDeltaHeadSize / kVectorSize;
constexpr int kTokensPerThread = kDeltaChunk * kHeadLanes / kThreads;
constexpr int kHistory = kDeltaConvTaps - 1;
constexpr float kUnitLengthEps = 1e-6F;

using Matrix = float[kDeltaChunk][kDeltaChunk + 4];  // padded against bank conflicts

struct Gates {
  float log_decay[kDeltaChunk];  // summed from the start of the chunk or of the token's row
  float beta[kDeltaChunk];
};

struct Shared {
  union {
    ChunkKeys keys;
    struct {
      Matrix overlaps;  // beta K K^T * D; the squares on the diagonal are replaced by those of the inverse
      decltype(ChunkMixing::triangles) triangles;
    } solve;
  };
  Gates gates[kMaxDeltaGroup];
  int positions[kDeltaChunk];  // 0 past the last token
};

template <class T>
__device__ void copy_out(T& global, const T& shared) {
  static_assert(sizeof(T) % (kThreads * sizeof(uint4)) == 0);
#pragma unroll
  for (int i = 0; i < sizeof(T) / sizeof(uint4); i += kThreads) {
    reinterpret_cast<uint4*>(&global)[i + threadIdx.x] = reinterpret_cast<const uint4*>(&shared)[i + threadIdx.x];
  }
}

/// Calls emit(token in the chunk, column, values) with the convolution and SiLU of one head of qkv.
template <class Emit>
__device__ void convolve(const DeltaPrepare& args, const int* positions, int head, Emit emit) {
  const int first = threadIdx.x / kHeadLanes * kTokensPerThread;
  const int column = threadIdx.x % kHeadLanes * kVectorSize;
  const int channel = head * kDeltaHeadSize + column;
  const int channels = (2 * args.chunks.key_heads + args.chunks.value_heads) * kDeltaHeadSize;

  Packed inputs[kHistory + kTokensPerThread];
#pragma unroll
  for (int i = 0; i < kHistory + kTokensPerThread; ++i) {
    const int token = blockIdx.y * kDeltaChunk + first + i - kHistory;
    const bool wanted = token < args.chunks.tokens && kHistory - i <= positions[first];
    inputs[i] = wanted ? load_packed(args.qkv + token * args.qkv_stride + channel) : Packed{};
  }
  Floats weights[kDeltaConvTaps];
  Floats window[kDeltaConvTaps];
#pragma unroll
  for (int tap = 0; tap < kDeltaConvTaps; ++tap) {
    weights[tap] = load(args.conv + tap * channels + channel);
    window[tap] = widen(inputs[max(tap - 1, 0)]);
  }
#pragma unroll
  for (int i = 0; i < kTokensPerThread; ++i) {
    const bool starts_row = positions[first + i] == 0;
#pragma unroll
    for (int tap = 0; tap < kHistory; ++tap)
      window[tap] = each([&](int j) { return starts_row ? 0 : window[tap + 1][j]; });
    window[kHistory] = widen(inputs[kHistory + i]);
    emit(first + i, column, each([&](int j) {
           float sum = 0;
#pragma unroll
           for (int tap = 0; tap < kDeltaConvTaps; ++tap) sum += weights[tap][j] * window[tap][j];
           return fast_silu(sum);
         }));
  }
}

/// By one warp, for one value head.
__device__ void prepare_gates(const DeltaPrepare& args, const int* positions, int head, Gates& gates) {
  const int lane = lane_index();
  uint64_t row_starts = 0;
  float carried = 0;
#pragma unroll
  for (int i = lane; i < kDeltaChunk; i += 32) {
    const int64_t token = min(static_cast<int>(blockIdx.y) * kDeltaChunk + i, args.chunks.tokens - 1);
    const float step = __bfloat162float(args.a[token * args.a_stride + head]) + args.dt_bias[head];
    float sum = -args.decay_rate[head] * (step > 20 ? step : log1pf(expf(step)));
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
      const float earlier = __shfl_up_sync(~0U, sum, distance);
      if (distance <= min(lane, positions[i])) sum += earlier;
    }
    if (positions[i] > lane) sum += carried;
    carried = __shfl_sync(~0U, sum, 31);
    gates.log_decay[i] = sum;
    gates.beta[i] = fast_sigmoid(__bfloat162float(args.b[token * args.b_stride + head]));
    row_starts |= static_cast<uint64_t>(__ballot_sync(~0U, positions[i] == 0)) << (i - lane);
  }
  __syncwarp();
  ChunkMixing& mixing = mixing_of(args.chunks, blockIdx.y, head);
  for (int i = lane; i < kDeltaChunk; i += 32) {
    const uint64_t later_starts = row_starts >> i >> 1;
    const int last = later_starts == 0 ? kDeltaChunk - 1 : i + __ffsll(later_starts) - 1;
    mixing.from_start[i] = positions[i] > i ? fast_exp(gates.log_decay[i]) : 0;
    mixing.to_end[i] = fast_exp(gates.log_decay[last] - gates.log_decay[i]);
  }
}

/// Replaces square (i, i) of the strictly lower `matrix` by that of (I + matrix)^-1. A lane solves for one column.
__device__ void invert_diagonal(Matrix& matrix, int i) {
  const int corner = i * kSquare;
  const int column = lane_index() % kSquare;
  float solution[kSquare];
#pragma unroll
  for (int row = 0; row < kSquare; ++row) {
    solution[row] = row == column ? 1 : 0;
#pragma unroll
    for (int k = 0; k < row; ++k) solution[row] -= matrix[corner + row][corner + k] * solution[k];
  }
  __syncwarp();
  if (lane_index() >= kSquare) return;
#pragma unroll
  for (int row = 0; row < kSquare; ++row) matrix[corner + row][corner + column] = solution[row];
}

/// sum += sign * left * square (i, j) of `matrix`, in tf32. Summing in the order in which a lane holds its columns
/// lets an accumulator be operand A as it is.
__device__ void add_product(Square& sum, float sign, const Square& left, const Matrix& matrix, int i, int j) {
#pragma unroll
  for (int k = 0; k < 2; ++k) {
    const float (&held)[4] = left.values[k];
    const uint32_t a[] = {to_tf32(sign * held[0]), to_tf32(sign * held[2]), to_tf32(sign * held[1]),
                          to_tf32(sign * held[3])};
    const int row = i * kSquare + Square::column(k, 0);
#pragma unroll
    for (int n = 0; n < 2; ++n) {
      const int column = j * kSquare + n * 8 + Square::row(0);
      mma_tf32(sum.values[n], a, to_tf32(matrix[row][column]), to_tf32(matrix[row + 1][column]));
    }
  }
}

/// Calls visit(value, row, column) for this lane's part of square (i, j).
template <class Visit>
__device__ void visit_square(Square& square, int i, int j, Visit visit) {
#pragma unroll
  for (int n = 0; n < 2; ++n) {
#pragma unroll
    for (int e = 0; e < 4; ++e)
      visit(square.values[n][e], i * kSquare + Square::row(e), j * kSquare + Square::column(n, e));
  }
}

__device__ void store_square(decltype(ChunkMixing::triangles)& tile, int2 corner, const Operand<kSquare>& square) {
#pragma unroll
  for (int part = 0; part < 4; ++part) {
    Bf16* pair = tile.at(corner.x + Square::row(part % 2 * 2), corner.y + Square::column(part / 2, 0));
    *reinterpret_cast<uint32_t*>(pair) = square.squares[0][part];
  }
}

/// Row i of T, from right to left, since inverse (I + overlaps) = I.
__device__ void solve_row(Shared& shared, const Gates& gates, int i) {
  const Matrix& overlaps = shared.solve.overlaps;
  Square inverse[kChunkSquares];
#pragma unroll
  for (int j = kChunkSquares - 1; j >= 0; --j) {
    if (j > i) continue;
    if (j == i) {
      visit_square(inverse[j], i, j, [&](float& value, int row, int column) { value = overlaps[row][column]; });
    } else {
      Square sum;
#pragma unroll
      for (int k = j + 1; k < kChunkSquares; ++k) {
        if (k <= i) add_product(sum, 1, inverse[k], overlaps, k, j);
      }
      add_product(inverse[j], -1, sum, overlaps, j, j);
    }
    Square scaled = inverse[j];
    visit_square(scaled, i, j, [&](float& value, int /*row*/, int column) { value *= gates.beta[column]; });
    store_square(shared.solve.triangles, ChunkMixing::of_t(i, j), Operand<kSquare>(scaled));
  }
}

__global__ void __launch_bounds__(kThreads, 3) delta_prepare(const __grid_constant__ DeltaPrepare args) {
  Shared& shared = shared_memory<Shared>();
  const DeltaChunks& chunks = args.chunks;
  const int key_head = blockIdx.x;
  const int chunk = blockIdx.y;
  const int group = chunks.value_heads / chunks.key_heads;
  const int first_token = chunk * kDeltaChunk;
  const int warp = threadIdx.x / 32;

  if (const int token = first_token + threadIdx.x; threadIdx.x < kDeltaChunk) {
    shared.positions[threadIdx.x] = token < chunks.tokens ? args.positions[token] : 0;
  }
  __syncthreads();
  for (int member = warp; member < group; member += kChunkSquares) {
    prepare_gates(args, shared.positions, key_head * group + member, shared.gates[member]);
  }
#pragma unroll 1
  for (int head = key_head * group; head < (key_head + 1) * group; ++head) {
    convolve(args, shared.positions, 2 * chunks.key_heads + head, [&](int i, int column, const Floats& values) {
      if (first_token + i < chunks.tokens) store(values_of(chunks, first_token + i, head) + column, values);
    });
  }
#pragma unroll 1
  for (int is_key = 0; is_key < 2; ++is_key) {
    auto& tile = is_key ? shared.keys.keys : shared.keys.queries;
    const float length = is_key ? 1 : rsqrtf(kDeltaHeadSize);
    convolve(
        args, shared.positions, is_key * chunks.key_heads + key_head, [&](int i, int column, const Floats& values) {
          const float scale = length * rsqrtf(reduce_lanes(dot(values, values), Sum{}, kHeadLanes) + kUnitLengthEps);
          store(tile.at(i, column), each([&](int j) { return values[j] * scale; }));
        });
  }
  __syncthreads();
  copy_out(keys_of(chunks, chunk, key_head), shared.keys);

  Square query_keys[kChunkSquares];
  Square key_keys[kChunkSquares];
  const auto against_keys = [&](Square(&products)[kChunkSquares], const Operand<kDeltaHeadSize>& mine) {
#pragma unroll
    for (int j = 0; j < kChunkSquares; ++j) {
      if (j <= warp) multiply_transposed(products[j], mine, shared.keys.keys, j * kSquare);
    }
  };
  against_keys(query_keys, {shared.keys.queries, warp * kSquare});
  against_keys(key_keys, {shared.keys.keys, warp * kSquare});
  __syncthreads();  // the keys' memory is reused

#pragma unroll 1
  for (int member = 0; member < group; ++member) {
    const Gates& gates = shared.gates[member];
    Operand<kSquare> attention[kChunkSquares];
#pragma unroll
    for (int j = 0; j < kChunkSquares; ++j) {
      if (j > warp) continue;
      Square decayed;
      visit_square(decayed, warp, j, [&](float& decay, int row, int column) {
        const bool visible = column <= row && row - column <= shared.positions[row];
        decay = visible ? fast_exp(gates.log_decay[row] - gates.log_decay[column]) : 0;
      });
#pragma unroll
      for (int n = 0; n < 2; ++n) {
#pragma unroll
        for (int e = 0; e < 4; ++e) {
          const int row = warp * kSquare + Square::row(e);
          shared.solve.overlaps[row][j * kSquare + Square::column(n, e)] =
              gates.beta[row] * key_keys[j].values[n][e] * decayed.values[n][e];
          decayed.values[n][e] *= query_keys[j].values[n][e];
        }
      }
      attention[j] = Operand<kSquare>(decayed);
    }
    __syncwarp();
    invert_diagonal(shared.solve.overlaps, warp);
    __syncthreads();
#pragma unroll
    for (int j = 0; j < kChunkSquares; ++j) {
      if (j <= warp) store_square(shared.solve.triangles, ChunkMixing::of_p(warp, j), attention[j]);
    }
    solve_row(shared, gates, warp);
    __syncthreads();
    copy_out(mixing_of(chunks, chunk, key_head * group + member).triangles, shared.solve.triangles);
  }
}

}  // namespace

void run(const DeltaPrepare& arguments, Stream stream) {
  static_assert(sizeof(Shared) <= kPortableSharedBytes);
  const dim3 grid(arguments.chunks.key_heads, (arguments.chunks.tokens + kDeltaChunk - 1) / kDeltaChunk);
  launch(delta_prepare, grid, kThreads, sizeof(Shared), stream, arguments);
}

}  // namespace blockdraft::kernels
