// Decoding attention. A thread block takes one KV head of one sequence, one split of its keys, and up to 64 of the
// queries that read them, ordered by node and then by head, 16 to a warp. It loads a tile of values while it multiplies
// by the keys, and the next keys while it multiplies by the values. With heads of 512 it takes 32 queries, and two
// warps compute the same scores and half of the result each.
//
// In a plain step one warp has all of a KV head's queries. A large batch then takes blocks of that warp alone, since
// more of those fit a multiprocessor, and so more loads are in flight.
#include <algorithm>

#include "base/arithmetic.h"
#include "kernels/common/early_launch.cuh"
#include "kernels/common/tile.cuh"
#include "kernels/decode/cached_attention.h"

namespace blockdraft::kernels {
namespace {

constexpr int kWarpRows = 16;
constexpr int kMostWarps = 4;
constexpr int kMergedColumns = 64;  // by one warp

/// One bit for each key of a tile.
using KeyMask = unsigned long long;

template <int Size>
constexpr int kTile = cached_tile(Size);
/// Those of the result that one warp holds.
template <int Size>
constexpr int kColumns = Size > 256 ? Size / 2 : Size;

template <int Size, int Warps>
constexpr int kQueries = std::min(kTile<Size>, Warps* kWarpRows);

template <int Size, int Warps>
struct Shared {
  Tile<kQueries<Size, Warps>, Size> queries;
  Tile<kTile<Size>, Size> keys;
  Tile<kTile<Size>, Size> values;
};

__device__ KeyMask keys_below(int count) { return count >= kPageTokens ? ~0ULL : (1ULL << max(count, 0)) - 1; }

/// Which of the tile of keys starting at `first` the step's node `row` sees. The four lanes that hold the node's scores
/// each look up a quarter of its path.
template <int Keys>
__device__ KeyMask visible_keys(const CachedAttention& a, int64_t row, int length, int first) {
  const int cached = length - first;
  KeyMask mask = keys_below(cached);
  if (a.window > 0) mask &= ~keys_below(cached + a.step.depths[row] - a.window + 1);
  if (cached >= Keys) return mask;
  const int reach = a.window > 0 ? a.window : a.step.width;
  if (!a.causal) {
    const int own = row % a.step.width;
    return mask | (keys_below(cached + min(own + reach, a.step.width)) & ~keys_below(cached + max(own - reach + 1, 0)));
  }
  const int least_depth = a.step.depths[row] - reach + 1;
#pragma unroll
  for (int quarter = 0; quarter < kPathLength; quarter += 4) {
    const int depth = quarter + lane_index() % 4;
    const int node = a.step.paths[row * kPathLength + depth];
    if (node >= 0 && depth >= least_depth && cached + node >= 0 && cached + node < Keys)
      mask |= 1ULL << (cached + node);
  }
  mask |= __shfl_xor_sync(~0U, mask, 1);
  return mask | __shfl_xor_sync(~0U, mask, 2);
}

/// The softmax of a warp's 16 rows, over the keys seen so far. Each lane holds parts of two rows.
template <int Size>
struct RunningSoftmax {
  static constexpr int kKeys = kTile<Size>;

  Accumulator<kColumns<Size>> out;
  float top[2] = {-INFINITY, -INFINITY};
  float total[2] = {};

  /// A logit that has no value. It must come first.
  __device__ void add_sink(int half, float logit) {
    top[half] = logit * kLog2E;
    total[half] = lane_index() % 4 == 0 ? 1 : 0;
  }

  /// Turns scores into weights, and rescales the earlier sums to match.
  __device__ void weigh(Accumulator<kKeys>& scores, int half, KeyMask visible) {
    const float scale = kLog2E * rsqrtf(Size);
    float new_top = top[half];
#pragma unroll
    for (int i = 0; i < kKeys / 4; ++i) {
      float& score = scores.values[i / 2][2 * half + i % 2];
      score = (visible >> scores.column(i / 2, i % 2) & 1) != 0 ? score * scale : -INFINITY;
      new_top = fmaxf(new_top, score);
    }
    new_top = row_max(new_top);
    const float base = new_top == -INFINITY ? 0 : new_top;
    const float fade = fast_exp2(top[half] - base);
    top[half] = new_top;
    total[half] *= fade;
#pragma unroll
    for (int i = 0; i < kColumns<Size> / 4; ++i) out.values[i / 2][2 * half + i % 2] *= fade;
#pragma unroll
    for (int i = 0; i < kKeys / 4; ++i) {
      float& score = scores.values[i / 2][2 * half + i % 2];
      score = fast_exp2(score - base);
      total[half] += score;
    }
  }
};

/// The queries stay in shared memory, since the largest heads leave no registers for them.
template <int Size, int Warps>
__device__ Accumulator<kTile<Size>> attention_scores(const Shared<Size, Warps>& shared, int first_row) {
  Accumulator<kTile<Size>> scores;
#pragma unroll
  for (int column = 0; column < Size; column += 16) {
    uint32_t queries[4];
    shared.queries.load_a(queries, first_row, column);
#pragma unroll
    for (int n = 0; n < kTile<Size> / 16; ++n) {
      uint32_t keys[4];
      shared.keys.load_b_transposed(keys, n * 16, column);
      mma_bf16(scores.values[2 * n], queries, keys[0], keys[1]);
      mma_bf16(scores.values[2 * n + 1], queries, keys[2], keys[3]);
    }
  }
  return scores;
}

/// Grid: splits, row tiles of each KV head, sequences.
template <int Size, int Warps>
__global__ void __launch_bounds__(32 * Warps) attend_kernel(const CachedAttention a) {
  static_assert(sizeof(Shared<Size, Warps>) <= kPortableSharedBytes);
  constexpr int kThreads = 32 * Warps;
  constexpr int kKeys = kTile<Size>;
  constexpr int kRows = kQueries<Size, Warps>;
  auto& shared = shared_memory<Shared<Size, Warps>>();
  begin_in_turn();
  const int group = a.heads / a.layout.kv_heads;
  const int kv_head = blockIdx.y % a.layout.kv_heads;
  const int first_row = blockIdx.y / a.layout.kv_heads * kRows;
  const int rows = a.step.width * group - first_row;
  const int warp_row = threadIdx.x / 32 * 16 % kRows;
  const int column_part = Size > kColumns<Size> ? threadIdx.x / 32 * 16 / kRows : 0;
  const auto node_row = [&](int row) {
    return static_cast<int64_t>(blockIdx.z) * a.step.width + (first_row + min(row, rows - 1)) / group;
  };
  const auto query_head = [&](int row) {
    return node_row(row) * a.heads + kv_head * group + (first_row + row) % group;
  };

  const int length = a.step.lengths[blockIdx.z];
  const int cache_index = a.step.sequences[blockIdx.z];
  const int oldest = a.window > 0 ? max(length - a.window + 1, 0) / kKeys * kKeys : 0;
  const int share = (length + a.step.width - oldest + a.splits * kKeys - 1) / (a.splits * kKeys) * kKeys;
  const int begin = oldest + blockIdx.x * share;
  const int end = min(begin + share, length + a.step.width);
  const auto fetch = [&](Tile<kKeys, Size>& tile, const Bf16* plane, int first) {
    if (first < end)
      tile.template fetch<kThreads>(plane + a.layout.offset(cache_index, kv_head, first), Size, end - first);
    commit_copies();
  };
  for (int i = threadIdx.x * 8; i < min(static_cast<int>(round_up(rows, kWarpRows)), kRows) * Size; i += kThreads * 8) {
    copy_async(shared.queries.at(i / Size, i % Size), a.queries + query_head(i / Size) * Size + i % Size,
               i / Size < rows);
  }
  fetch(shared.keys, a.layer, begin);

  RunningSoftmax<Size> softmax;
  if (a.sinks != nullptr && blockIdx.x == 0) {
#pragma unroll
    for (int half = 0; half < 2; ++half)
      softmax.add_sink(half, a.sinks[query_head(warp_row + softmax.out.row(2 * half)) % a.heads]);
  }
  for (int first = begin; first < end; first += kKeys) {
    fetch(shared.values, a.layer + a.layout.plane(), first);
    KeyMask visible[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      visible[half] = visible_keys<kKeys>(a, node_row(warp_row + softmax.out.row(2 * half)), length, first);
    }
    wait_for_copies<1>();
    __syncthreads();
    Accumulator<kKeys> scores;
    if (warp_row < rows) scores = attention_scores(shared, warp_row);
    __syncthreads();
    fetch(shared.keys, a.layer, first + kKeys);
    if (warp_row < rows) {
      softmax.weigh(scores, 0, visible[0]);
      softmax.weigh(scores, 1, visible[1]);
    }
    wait_for_copies<1>();
    __syncthreads();
    if (warp_row < rows)
      multiply(softmax.out, Operand<kKeys>(scores), shared.values.template part<kColumns<Size>>(column_part));
    __syncthreads();
  }
  wait_for_copies();

#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const float total = row_sum(softmax.total[half]);
    const int row = warp_row + softmax.out.row(2 * half);
    if (row >= rows) continue;
    const int64_t part = query_head(row) * a.splits + blockIdx.x;
    if (a.splits > 1 && column_part == 0 && lane_index() % 4 == 0)
      a.partial_lse[part] = softmax.top[half] + log2f(total);
    if (a.splits > 1 && total == 0) continue;
    const float inverse = 1 / total;
#pragma unroll
    for (int i = 0; i < kColumns<Size> / 8; ++i) {
      const float2 pair{softmax.out.values[i][2 * half] * inverse, softmax.out.values[i][2 * half + 1] * inverse};
      const int64_t at = part * Size + column_part * kColumns<Size> + softmax.out.column(i, 0);
      if (a.splits > 1) {
        *reinterpret_cast<float2*>(a.partial_out + at) = pair;
      } else {
        *reinterpret_cast<uint32_t*>(a.out + at) = pack_bf16(pair.x, pair.y);
      }
    }
  }
}

/// Grid: query heads of all rows, with a warp for each kMergedColumns. A split that saw no key wrote no output.
__global__ void merge_kernel(const CachedAttention a) {
  begin_in_turn();
  const int64_t head = blockIdx.x;
  const int size = a.layout.head_size;
  const float lse = lane_index() < a.splits ? a.partial_lse[head * a.splits + lane_index()] : -INFINITY;
  float top = lse;
  for (int distance = 16; distance > 0; distance /= 2) top = fmaxf(top, __shfl_xor_sync(~0U, top, distance));
  const float own_weight = fast_exp2(lse - top);

  float2 parts[kMaxKeySplits];
  float weights[kMaxKeySplits];
#pragma unroll
  for (int split = 0; split < kMaxKeySplits; ++split) {
    const float* part = a.partial_out + (head * a.splits + split) * size + 2 * threadIdx.x;
    weights[split] = __shfl_sync(~0U, own_weight, split);
    parts[split] = weights[split] > 0 ? *reinterpret_cast<const float2*>(part) : float2{};
  }
  float2 sum{};
  float total = 0;
#pragma unroll
  for (int split = 0; split < kMaxKeySplits; ++split) {
    sum.x += weights[split] * parts[split].x;
    sum.y += weights[split] * parts[split].y;
    total += weights[split];
  }
  *reinterpret_cast<uint32_t*>(a.out + head * size + 2 * threadIdx.x) = pack_bf16(sum.x / total, sum.y / total);
}

template <int Size>
void attend(const CachedAttention& a, Stream stream) {
  const int rows = a.step.width * a.heads / a.layout.kv_heads;
  const dim3 grid(a.splits, ceil_div(rows, kTile<Size>) * a.layout.kv_heads, a.step.batch_size);
  if constexpr (Size <= 128) {
    if (a.splits == 1 && rows <= kWarpRows)
      return launch_early(attend_kernel<Size, 1>, grid, 32, sizeof(Shared<Size, 1>), stream, a);
  }
  launch_early(attend_kernel<Size, kMostWarps>, grid, 32 * kMostWarps, sizeof(Shared<Size, kMostWarps>), stream, a);
  if (a.splits == 1) return;
  launch_early(merge_kernel, a.step.batch_size * a.step.width * a.heads, Size / kMergedColumns * 32, 0, stream, a);
}

}  // namespace

void run(const CachedAttention& arguments, Stream stream) {
  if (arguments.layout.head_size == 64) return attend<64>(arguments, stream);
  if (arguments.layout.head_size == 128) return attend<128>(arguments, stream);
  if (arguments.layout.head_size == 256) return attend<256>(arguments, stream);
  attend<512>(arguments, stream);
}

}  // namespace blockdraft::kernels
