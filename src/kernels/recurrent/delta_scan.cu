// The second kernel of the chunked delta rule, which carries each row's state through its chunks in order. The columns
// of a state evolve independently, so a thread block takes half of one head's. Four warps scan: each keeps 16 columns
// in its accumulators, transposed, so that one MMA's result is the next one's operand. Four more warps feed them, by
// loading the chunks and convolving the values.
#include "kernels/hopper/warpgroup.cuh"
#include "kernels/recurrent/gated_delta.cuh"

namespace blockdraft::kernels {
namespace {

constexpr int kTeam = 128;  // threads that feed, and threads that scan
constexpr int kThreads = 2 * kTeam;
constexpr int kBlockColumns = 64;
constexpr int kBlocksPerHead = kDeltaHeadSize / kBlockColumns;
constexpr int kRowsAtOnce = 16;  // a block takes further rows one after another, with no pause in its feeding

// Barriers, at which both teams wait. When a step is ready, the stage of the step before is free.
constexpr int kStepReady = 1;
constexpr int kValuesTaken = 2;

using State = Accumulator<kDeltaHeadSize>;  // S^T
using ByToken = Accumulator<kDeltaChunk>;   // a column for each token

struct alignas(1024) Stage {
  ChunkKeys keys;
  ChunkMixing mixing;
};

template <int Stages>
struct Shared {
  Stage stages[Stages];
  Tile<kDeltaChunk, kBlockColumns> values;  // zeros for other rows' tokens, which makes their updates zero
};

__device__ int block_head() { return blockIdx.x / kBlocksPerHead; }
__device__ int block_column() { return blockIdx.x % kBlocksPerHead * kBlockColumns; }

/// Walks the block's steps: each chunk of each of its rows.
struct Cursor {
  int row = static_cast<int>(blockIdx.y - gridDim.y);
  int begin = 0;
  int end = 0;
  int chunk = 0;

  __device__ explicit Cursor(const DeltaScan& args) { next_row(args); }

  __device__ bool done() const { return begin == end; }
  __device__ int first_token() const { return chunk * kDeltaChunk; }
  __device__ bool ends_row() const { return first_token() + kDeltaChunk >= end; }

  __device__ void advance(const DeltaScan& args) {
    if (ends_row()) return next_row(args);
    ++chunk;
  }

  __device__ void next_row(const DeltaScan& args) {
    begin = end;
    while (begin == end && end < args.chunks.tokens && (row += gridDim.y) < args.rows) {
      begin = args.row_bounds[row];
      end = args.row_bounds[row + 1];
    }
    chunk = begin / kDeltaChunk;
  }
};

template <class T>
__device__ void fetch_whole(T& shared, const T& global) {
  constexpr int kVectors = sizeof(T) / sizeof(Packed);
  Packed* destination = reinterpret_cast<Packed*>(&shared) + threadIdx.x;
  const Packed* source = reinterpret_cast<const Packed*>(&global) + threadIdx.x;
#pragma unroll
  for (int first = 0; first < kVectors; first += kTeam) {
    if (first + kTeam <= kVectors || first + threadIdx.x < kVectors) copy_async(destination + first, source + first);
  }
}

template <bool OnHopper, int Stages>
__device__ void feed(const DeltaScan& args, Shared<Stages>& shared) {
  constexpr int kTokens = kDeltaChunk * kBlockColumns / kVectorSize / kTeam;
  const DeltaChunks& chunks = args.chunks;
  const int key_head = block_head() / (chunks.value_heads / chunks.key_heads);
  const int first = threadIdx.x / (kBlockColumns / kVectorSize) * kTokens;
  const int column = threadIdx.x % (kBlockColumns / kVectorSize) * kVectorSize;
  const int channel = (2 * chunks.key_heads + block_head()) * kDeltaHeadSize + block_column() + column;

  Cursor next(args);
  Cursor fetched = next;
  const auto fetch = [&](unsigned step) {
    if (!fetched.done()) {
      fetch_whole(shared.stages[step % Stages].keys, keys_of(chunks, fetched.chunk, key_head));
      fetch_whole(shared.stages[step % Stages].mixing, mixing_of(chunks, fetched.chunk, block_head()));
      fetched.advance(args);
    }
    commit_copies();
  };
  const auto load_next = [&] {
    return ConvInputs<kTokens>(chunks, channel, next.first_token() + first, next.begin, next.end);
  };

  const Convolution convolution(chunks, channel);
  ConvInputs<kTokens> upcoming = load_next();
#pragma unroll 1
  for (int step = 0; step < Stages - 1; ++step) fetch(step);
  for (int step = 0; !next.done(); ++step) {
    const ConvInputs<kTokens> inputs = upcoming;
    const int own_tokens = next.end - next.first_token() - first;
    next.advance(args);
    upcoming = load_next();
    Packed values[kTokens];
#pragma unroll
    for (int i = 0; i < kTokens; ++i) {
      const Packed convolved = to_bf16(convolution.at(inputs, i));
      values[i] = i < own_tokens ? convolved : Packed{};
    }

    sync_barrier(kValuesTaken, kThreads);
#pragma unroll
    for (int i = 0; i < kTokens; ++i) store(shared.values.at(first + i, column), values[i]);
    wait_for_copies<Stages - 2>();
    if constexpr (OnHopper) publish_to_warpgroups();
    sync_barrier(kStepReady, kThreads);
    fetch(step + Stages - 1);
  }
  sync_barrier(kValuesTaken, kThreads);
}

__device__ void scale_tokens(ByToken& matrix, const float* factors) {
#pragma unroll
  for (int i = 0; i < kDeltaChunk / 8; ++i) {
    const float2 pair = *reinterpret_cast<const float2*>(factors + ByToken::column(i, 0));
#pragma unroll
    for (int e = 0; e < 4; ++e) matrix.values[i][e] *= e % 2 == 0 ? pair.x : pair.y;
  }
}

/// values - recalled
__device__ Operand<kDeltaChunk> surprise_of(const Operand<kDeltaChunk>& values, ByToken recalled) {
#pragma unroll
  for (int i = 0; i < kDeltaChunk / 8; ++i) {
#pragma unroll
    for (int e = 0; e < 4; ++e) {
      const uint32_t pair = values.squares[i / 2][i % 2 * 2 + e / 2];
      recalled.values[i][e] = __uint_as_float(e % 2 == 0 ? pair << 16 : pair & 0xffff0000U) - recalled.values[i][e];
    }
  }
  return Operand<kDeltaChunk>(recalled);
}

/// Writes O^T as O, for the tokens of the cursor's row.
__device__ void store_outputs(const DeltaScan& args, const Cursor& cursor, int column,
                              const Operand<kDeltaChunk>& out) {
  const int stride = args.chunks.value_heads * kDeltaHeadSize;
  Bf16* corner = args.out + int64_t{cursor.first_token()} * stride + block_head() * kDeltaHeadSize + column;
#pragma unroll
  for (int i = 0; i < kChunkSquares; ++i) {
    const auto part = [&](int index) { return transpose_matrix(out.squares[i][index]); };
    const int first = cursor.first_token() + i * kSquare;
    store_square(
        {part(0), part(2), part(1), part(3)},
        [&](int row, int offset) { return corner + ((i * kSquare + row) * stride + offset); }, cursor.begin - first,
        cursor.end - first);
  }
}

/// Calls `visit` with each element of the warp's columns of `state`, and with its place in the row's stored state.
template <class Visit>
__device__ void visit_stored_state(const DeltaScan& args, int row, int column, State& state, Visit visit) {
  const int64_t sequence = args.final_states ? args.sequences[row] : -1;
  if (sequence < 0) return;
  float* stored = args.final_states +
                  (sequence * args.chunks.value_heads + block_head()) * kDeltaHeadSize * kDeltaHeadSize + column;
#pragma unroll
  for (int e = 0; e < kDeltaHeadSize / 2; ++e) {
    visit(state.values[e / 4][e % 4], stored[State::column(e / 4, e % 4) * kDeltaHeadSize + State::row(e % 4)]);
  }
}

template <class Mma, bool Resumes, int Stages>
__device__ void scan(const DeltaScan& args, const Shared<Stages>& shared) {
  const int own_column = threadIdx.x % kTeam / 32 * kSquare;
  State state;
  sync_barrier(kValuesTaken, kThreads);
  unsigned step = 0;
  for (Cursor cursor(args); !cursor.done(); cursor.advance(args), ++step) {
    const auto& [keys, mixing] = shared.stages[step % Stages];
    if (Resumes && cursor.first_token() == cursor.begin) {
      visit_stored_state(args, cursor.row, block_column() + own_column, state,
                         [](float& own, float& stored) { own = stored; });
    }
    const Operand<kDeltaHeadSize> entering(state);
    sync_barrier(kStepReady, kThreads);
    ByToken recalled;
    ByToken out;
    Mma::assign_transposed(recalled, entering, keys.keys);
    Mma::assign_transposed(out, entering, keys.queries);
    Operand<kDeltaChunk> values;  // V^T
#pragma unroll
    for (int i = 0; i < kChunkSquares; ++i) shared.values.load_a_transposed(values.squares[i], i * kSquare, own_column);

    Mma::template wait<1>(recalled);
    scale_tokens(recalled, mixing.from_start);
    ByToken updates;
    Mma::add_lower_transposed(updates, surprise_of(values, recalled), mixing.triangles, ChunkMixing::of_t);
    Mma::template wait<1>(out);
    scale_tokens(out, mixing.from_start);
    const float kept = mixing.from_start[min(cursor.end - cursor.first_token(), kDeltaChunk) - 1];
    Mma::template wait<0>(updates, state);
#pragma unroll
    for (int e = 0; e < kDeltaHeadSize / 2; ++e) state.values[e / 4][e % 4] *= kept;
    Mma::add_lower_transposed(out, Operand<kDeltaChunk>(updates), mixing.triangles, ChunkMixing::of_p);
    scale_tokens(updates, mixing.to_end);
    Mma::add(state, Operand<kDeltaChunk>(updates), keys.keys);
    sync_barrier(kValuesTaken, kThreads);  // this late, to leave the feeders most of the step
    Mma::template wait<1>(out);
    store_outputs(args, cursor, block_column() + own_column, Operand<kDeltaChunk>(out));
    Mma::template wait<0>(state);

    if (cursor.ends_row()) {
      visit_stored_state(args, cursor.row, block_column() + own_column, state,
                         [](float& own, float& stored) { stored = own; });
      state = {};
    }
  }
}

template <class Mma, int Stages, bool Resumes>
__global__ void __launch_bounds__(kThreads, 1) delta_scan(const __grid_constant__ DeltaScan args) {
  if constexpr (Mma::kAvailable) {
    auto& shared = shared_memory<Shared<Stages>>();
    if (warpgroup_index() == 0) {
      feed<std::is_same_v<Mma, WarpgroupMma>>(args, shared);
    } else {
      scan<Mma, Resumes>(args, shared);
    }
  }
}

template <class Mma, int Stages>
void launch_scan(const DeltaScan& arguments, Stream stream) {
  const dim3 grid(arguments.chunks.value_heads * kBlocksPerHead, min(arguments.rows, kRowsAtOnce));
  const auto kernel = arguments.resumes ? delta_scan<Mma, Stages, true> : delta_scan<Mma, Stages, false>;
  launch(kernel, grid, kThreads, sizeof(Shared<Stages>), stream, arguments);
}

}  // namespace

void run(const DeltaScan& arguments, Stream stream) {
  static_assert(sizeof(Shared<2>) <= kPortableSharedBytes);
  arguments.hopper ? launch_scan<WarpgroupMma, 4>(arguments, stream) : launch_scan<WarpMma, 2>(arguments, stream);
}

}  // namespace blockdraft::kernels
