// The first kernel of the chunked delta rule: Q, K and the matrices T and P of each chunk (see gated_delta.cuh). A
// thread block takes one chunk of one key head, with the value heads that share it.
//
// The decays D factor out of the inverse: T = ((I + beta K K^T below the diagonal)^-1 beta) * D. So the value heads
// solve against one K K^T, and every entry of the inverse stays within 1.
#include "kernels/common/reduce.cuh"
#include "kernels/recurrent/gated_delta.cuh"

namespace blockdraft::kernels {
namespace {

constexpr int kWarps = kChunkSquares;
constexpr int kThreads = 32 * kWarps;
constexpr int kHeadLanes = kDeltaHeadSize / kVectorSize;
constexpr int kTokensPerThread = kDeltaChunk * kHeadLanes / kThreads;
constexpr float kUnitLengthEps = 1e-6F;
static_assert(kMaxDeltaGroup <= kWarps);

/// In shared memory, rounded to tf32.
struct alignas(16) SharedSquare {
  float values[kSquare][kSquare + 4];  // padded against bank conflicts

  __device__ void write(const Square& square) {
#pragma unroll
    for (int e = 0; e < 8; ++e) {
      values[Square::row(e % 4)][Square::column(e / 4, e % 4)] = __uint_as_float(to_tf32(square.values[e / 4][e % 4]));
    }
  }

  __device__ Square read() const {
    Square square;
#pragma unroll
    for (int e = 0; e < 8; ++e) square.values[e / 4][e % 4] = values[Square::row(e % 4)][Square::column(e / 4, e % 4)];
    return square;
  }
};

struct Triangle {
  SharedSquare squares[kChunkSquares * (kChunkSquares + 1) / 2];

  __device__ SharedSquare& operator()(int i, int j) { return squares[i * (i + 1) / 2 + j]; }
};

struct alignas(16) Gates {
  float log_decay[kDeltaChunk];  // summed from the start of the chunk or of the token's row
  float beta[kDeltaChunk];
};

struct Shared {
  union {
    ChunkKeys keys;
    struct {
      Triangle query_keys;
      Triangle key_keys;
      SharedSquare diagonals[kMaxDeltaGroup][kChunkSquares];  // of each value head's inverse
    } solve;
  };
  Gates gates[kMaxDeltaGroup];
};

/// The position of each of the chunk's tokens in its row, two to a lane. Past the last token they are 0.
struct Positions {
  int halves[2];

  __device__ explicit Positions(const DeltaPrepare& args) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int token = blockIdx.y * kDeltaChunk + half * 32 + lane_index();
      halves[half] = token < args.chunks.tokens ? args.positions[token] : 0;
    }
  }

  /// All lanes must ask about the same half.
  __device__ int of(int i) const { return __shfl_sync(~0U, i < 32 ? halves[0] : halves[1], i); }
};

/// One warp computes the gates and decays of one value head.
__device__ void prepare_gates(const DeltaPrepare& args, const Positions& positions, int head, Gates& gates) {
  const int lane = lane_index();
  uint64_t row_starts = 0;
  float carried = 0;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int i = half * 32 + lane;
    const int position = positions.halves[half];
    const int64_t token = min(static_cast<int>(blockIdx.y) * kDeltaChunk + i, args.chunks.tokens - 1);
    const float step = __bfloat162float(args.a[token * args.a_stride + head]) + args.dt_bias[head];
    gates.beta[i] = fast_sigmoid(__bfloat162float(args.b[token * args.b_stride + head]));
    float sum = -args.decay_rate[head] * (fmaxf(step, 0) + log1pf(fast_exp(-fabsf(step))));
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
      const float earlier = __shfl_up_sync(~0U, sum, distance);
      if (distance <= min(lane, position)) sum += earlier;
    }
    if (position > lane) sum += carried;
    carried = __shfl_sync(~0U, sum, 31);
    gates.log_decay[i] = sum;
    row_starts |= uint64_t{__ballot_sync(~0U, position == 0)} << half * 32;
  }
  __syncwarp();
  ChunkMixing& mixing = mixing_of(args.chunks, blockIdx.y, head);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int i = half * 32 + lane;
    const uint64_t later_starts = row_starts >> i >> 1;
    const int last = later_starts == 0 ? kDeltaChunk - 1 : i + __ffsll(later_starts) - 1;
    mixing.from_start[i] = positions.halves[half] > i ? fast_exp(gates.log_decay[i]) : 0;
    mixing.to_end[i] = fast_exp(gates.log_decay[last] - gates.log_decay[i]);
  }
}

/// Convolves one head of qkv and scales it to `length`.
__device__ void prepare_keys(const DeltaChunks& chunks, const Positions& positions, int head, float length,
                             Tile<kDeltaChunk, kDeltaHeadSize>& tile) {
  const int first = threadIdx.x / kHeadLanes * kTokensPerThread;
  const int column = threadIdx.x % kHeadLanes * kVectorSize;
  const int channel = head * kDeltaHeadSize + column;
  const ConvInputs<kTokensPerThread> inputs(chunks, channel, blockIdx.y * kDeltaChunk + first, 0, chunks.tokens);
  const Convolution convolution(chunks, channel);
#pragma unroll
  for (int i = 0; i < kTokensPerThread; ++i) {
    const Floats values = convolution.at(inputs, i, positions.of(first + i));
    const float scale = length * rsqrtf(reduce_lanes(dot(values, values), Sum{}, kHeadLanes) + kUnitLengthEps);
    store(tile.at(first + i, column), each([&](int j) { return values[j] * scale; }));
  }
}

/// Half a warp inverts one square on the diagonal; each lane solves for one column.
__device__ void invert_diagonal(const SharedSquare& key_keys, const float* beta, SharedSquare& inverse) {
  const int column = lane_index() % kSquare;
  float solution[kSquare];
#pragma unroll
  for (int row = 0; row < kSquare; ++row) {
    float rest = row == column ? 1 : 0;
#pragma unroll
    for (int k = 0; k < row; ++k) rest -= key_keys.values[row][k] * solution[k];
    solution[row] = beta[row] * rest;
  }
#pragma unroll
  for (int row = 0; row < kSquare; ++row) inverse.values[row][column] = __uint_as_float(to_tf32(solution[row]));
}

/// sum += sign * left * right, in tf32. Summing in the order in which a lane holds its columns lets an accumulator be
/// operand A as it is.
__device__ void add_matmul(Square& sum, float sign, const Square& left, const SharedSquare& right) {
#pragma unroll
  for (int k = 0; k < 2; ++k) {
    const auto held = [&](int e) { return to_tf32(sign * left.values[k][e]); };
    const uint32_t a[] = {held(0), held(2), held(1), held(3)};
#pragma unroll
    for (int n = 0; n < 2; ++n) {
      const auto b = [&](int e) { return __float_as_uint(right.values[Square::column(k, e)][n * 8 + Square::row(0)]); };
      mma_tf32(sum.values[n], a, b(0), b(1));
    }
  }
}

/// One warp computes row I of the squares of T and P. The inverse's row is found from right to left.
template <int I>
__device__ void finish_row(Shared& shared, const Positions& positions, int member, ChunkMixing& mixing) {
  const float* log_decay = shared.gates[member].log_decay;
  const int rows[] = {I * kSquare + Square::row(0), I * kSquare + Square::row(2)};
  const int row_starts[] = {rows[0] - positions.of(rows[0]), rows[1] - positions.of(rows[1])};
  Square inverse[I + 1];
  inverse[I] = shared.solve.diagonals[member][I].read();
#pragma unroll
  for (int j = I; j >= 0; --j) {
    Square sum;
#pragma unroll
    for (int k = I; k > j; --k) add_matmul(sum, 1, inverse[k], shared.solve.key_keys(k, j));
    if (j < I) add_matmul(inverse[j], -1, sum, shared.solve.diagonals[member][j]);

    Square t = inverse[j];
    Square p = shared.solve.query_keys(I, j).read();
#pragma unroll
    for (int e = 0; e < 8; ++e) {
      const int half = e % 4 / 2;
      const int column = j * kSquare + Square::column(e / 4, e % 4);
      const bool visible = row_starts[half] <= column && (j < I || column <= rows[half]);
      const float decay = fast_exp(visible ? log_decay[rows[half]] - log_decay[column] : -INFINITY);
      t.values[e / 4][e % 4] *= decay;
      p.values[e / 4][e % 4] *= decay;
    }
    const auto write = [&](const Square& square, int2 corner) {
      store_square(Operand<kSquare>(square).squares[0],
                   [&](int row, int column) { return mixing.triangles.at(corner.x + row, corner.y + column); });
    };
    write(t, ChunkMixing::of_t(I, j));
    write(p, ChunkMixing::of_p(I, j));
  }
}

__global__ void __launch_bounds__(kThreads, 4) delta_prepare(const __grid_constant__ DeltaPrepare args) {
  Shared& shared = shared_memory<Shared>();
  const DeltaChunks& chunks = args.chunks;
  const int key_head = blockIdx.x;
  const int group = chunks.value_heads / chunks.key_heads;
  const int warp = threadIdx.x / 32;

  const Positions positions(args);
#pragma unroll 1
  for (int is_key = 0; is_key < 2; ++is_key) {
    prepare_keys(chunks, positions, is_key * chunks.key_heads + key_head, is_key ? 1 : rsqrtf(kDeltaHeadSize),
                 is_key ? shared.keys.keys : shared.keys.queries);
  }
  if (warp < group) prepare_gates(args, positions, key_head * group + warp, shared.gates[warp]);
  __syncthreads();
  auto* kept = reinterpret_cast<Packed*>(&keys_of(chunks, blockIdx.y, key_head));
#pragma unroll
  for (int i = 0; i < sizeof(ChunkKeys) / sizeof(Packed); i += kThreads) {
    kept[i + threadIdx.x] = reinterpret_cast<const Packed*>(&shared.keys)[i + threadIdx.x];
  }

  Square dots[2][kChunkSquares];  // row `warp` of Q K^T and of K K^T
#pragma unroll
  for (int is_key = 0; is_key < 2; ++is_key) {
    const Operand<kDeltaHeadSize> left(is_key ? shared.keys.keys : shared.keys.queries, warp * kSquare);
#pragma unroll
    for (int j = 0; j < kChunkSquares; ++j) {
      if (j <= warp) multiply_transposed(dots[is_key][j], left, shared.keys.keys, j * kSquare);
    }
  }
  __syncthreads();  // the keys' memory is reused
#pragma unroll
  for (int j = 0; j < kChunkSquares; ++j) {
    if (j > warp) continue;
    shared.solve.query_keys(warp, j).write(dots[0][j]);
    shared.solve.key_keys(warp, j).write(dots[1][j]);
  }
  __syncwarp();
#pragma unroll 1
  for (int member = lane_index() / kSquare; member < group; member += 2) {
    invert_diagonal(shared.solve.key_keys(warp, warp), shared.gates[member].beta + warp * kSquare,
                    shared.solve.diagonals[member][warp]);
  }
  __syncthreads();

#pragma unroll 1
  for (int member = 0; member < group; ++member) {
    ChunkMixing& mixing = mixing_of(chunks, blockIdx.y, key_head * group + member);
    const int row = (warp + member) % kWarps;  // later rows are longer, so the warps take turns
    if (row == 0) finish_row<0>(shared, positions, member, mixing);
    if (row == 1) finish_row<1>(shared, positions, member, mixing);
    if (row == 2) finish_row<2>(shared, positions, member, mixing);
    if (row == 3) finish_row<3>(shared, positions, member, mixing);
  }
}

}  // namespace

void run(const DeltaPrepare& arguments, Stream stream) {
  static_assert(sizeof(Shared) <= kPortableSharedBytes);
  const dim3 grid(arguments.chunks.key_heads, (arguments.chunks.tokens + kDeltaChunk - 1) / kDeltaChunk);
  launch(delta_prepare, grid, kThreads, sizeof(Shared), stream, arguments);
}

}  // namespace blockdraft::kernels
