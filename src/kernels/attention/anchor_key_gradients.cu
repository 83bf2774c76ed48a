// The second kernel of anchor attention's backward pass: the gradients of keys and values. A thread block holds one
// tile of keys, of context tokens or of slots, and walks the queries that see any of them. Scores are transposed: keys
// are rows and queries are columns.
//
// Many queries see a tile of the context, so several thread blocks may each take a share of them. These add their sums
// one after another, which keeps the order fixed.
#include "kernels/attention/anchor_mask.cuh"

namespace blockdraft::kernels::attention {
namespace {

using Arguments = AnchorAttentionKeyGradients;
static_assert(Arguments::kKeysPerTile == kRows);

/// How many thread blocks share a tile of the context: enough to fill a large GPU. It does not depend on the GPU, so
/// neither does the order of sums.
__host__ __device__ int shares_of(const AnchorAttention& args) {
  // Under a window most tiles take equally long, which leaves fewer short ones to fill the last wave.
  const int enough = args.window < args.tokens ? 512 : 256;
  constexpr int kMostShares = 4;
  return std::clamp(enough / std::max(1, tiles_of(args.tokens, kRows) * args.kv_heads), 1, +kMostShares);
}

/// A thread block's work. The context comes first in the grid, since its early tiles take longest.
struct Share {
  bool own;  // whether the keys are slots
  int tile;
  int index = 0;
  int count = 1;
  Span keys;
  Span see_any;  // slots
  Span see_all{};

  __device__ explicit Share(const AnchorAttention& args) {
    const int context_shares = tiles_of(args.tokens, kRows) * shares_of(args);
    own = static_cast<int>(blockIdx.y) >= context_shares;
    if (own) {
      tile = blockIdx.y - context_shares;
      keys = {tile * kRows, min((tile + 1) * kRows, args.blocks * args.block_size)};
      see_any = whole_blocks(keys, args.block_size);
    } else {
      count = shares_of(args);
      tile = blockIdx.y / count;
      index = blockIdx.y % count;
      keys = {tile * kRows, min((tile + 1) * kRows, args.tokens)};
      find_viewers(args);
    }
  }

  /// Finds the slots that see any, and all, of the keys. Anchors and row starts ascend, so each condition holds for a
  /// prefix of the blocks, and counting finds its end.
  __device__ void find_viewers(const AnchorAttention& args) {
    const int last = keys.end - 1;
    see_any = see_all = {};
#pragma unroll 8
    for (int block = lane_index(); block < args.blocks; block += 32) {
      const int anchor = args.anchors[block];
      const int row_start = args.row_starts[block];
      see_any.first += anchor <= keys.first;
      see_any.end += row_start <= last && anchor - last < args.window;
      see_all.first += anchor <= last;
      see_all.end += row_start <= keys.first && anchor + args.block_size - 1 - keys.first < args.window;
    }
    const auto in_slots = [&](Span blocks) {
      return Span{__reduce_add_sync(~0u, blocks.first) * args.block_size,
                  __reduce_add_sync(~0u, blocks.end) * args.block_size};
    };
    see_any = in_slots(see_any);
    see_all = in_slots(see_all);
  }
};

/// The tiles of queries that a Share walks, one head after another, so that neighbouring thread blocks find each
/// other's in the L2 cache.
template <int Queries>
class Viewers {
 public:
  struct Cursor {
    int head;
    int slot;
  };

  __device__ Viewers(const AnchorAttention& args, const Share& share)
      : slots_{share.see_any.first + share.index * Queries, share.see_any.end},
        stride_(share.count * Queries),
        group_(args.heads / args.kv_heads) {}

  __device__ int steps() const { return group_ * tiles_of(slots_.end - slots_.first, stride_); }
  __device__ Cursor first() const { return {static_cast<int>(blockIdx.x) * group_, slots_.first}; }

  __device__ Cursor after(Cursor cursor) const {
    if (cursor.slot + stride_ < slots_.end) return {cursor.head, cursor.slot + stride_};
    return {cursor.head + 1, slots_.first};
  }

 private:
  Span slots_;
  int stride_;
  int group_;
};

template <int D>
__device__ void add_rows(const Heads<float>& destination, const Accumulator<D>& sums, Span keys) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int key = keys.first + row_of_thread(half);
    if (key >= keys.end) continue;
    auto* pairs = reinterpret_cast<float2*>(head_at<D>(destination, key, blockIdx.x)) + lane_index() % 4;
    float2 before[D / 8];
#pragma unroll
    for (int i = 0; i < D / 8; ++i) before[i] = __ldcg(pairs + 4 * i);
#pragma unroll
    for (int i = 0; i < D / 8; ++i) {
      __stcg(pairs + 4 * i, float2{before[i].x + sums.values[i][2 * half], before[i].y + sums.values[i][2 * half + 1]});
    }
  }
}

template <int D>
__device__ void write_rows(const Heads<Bf16>& destination, const Accumulator<D>& sums, Span keys) {
  store_rows(Operand<D>(sums), [&](int half) {
    const int key = keys.first + row_of_thread(half);
    return key < keys.end ? head_at<D>(destination, key, blockIdx.x) : nullptr;
  });
}

/// Runs `action` after the shares with a lower index have run theirs. This cannot deadlock: thread blocks start in
/// order, so those that it waits for are running or done.
template <class Action>
__device__ void in_turn(int32_t* turn, int index, Action action) {
  const bool leader = threadIdx.x % kComputeThreads == 0;
  if (leader && index > 0) {
    while (atomicAdd(turn, 0) != index) {
    }
    __threadfence();
  }
  sync_compute_threads();
  action();
  sync_compute_threads();
  if (leader) {
    __threadfence();
    atomicAdd(turn, 1);
  }
}

/// What a step needs to know of its queries, besides their vectors.
template <int Queries>
struct alignas(16) Columns {
  float log_sum_exp[Queries];
  float mean_grads[Queries];
  Span visible[Queries];  // empty past the last slot

  /// 2 * Queries threads take part. Each copies one word of `visible`, and one of `log_sum_exp` or `mean_grads`.
  __device__ void fetch(const Arguments& backward, bool own, Span slots, int head) {
    const AnchorAttention& args = backward.forward;
    const int word = threadIdx.x;
    if (word >= 2 * Queries) return;
    const int slot = slots.first + word % Queries;
    const float* table = word < Queries ? args.log_sum_exp : backward.notes.mean_grads;
    copy_word_async((word < Queries ? log_sum_exp : mean_grads) + word % Queries,
                    table + int64_t{slot} * args.heads + head, slot < slots.end);
    const Span* spans = backward.notes.visible + (own ? args.blocks * args.block_size : 0) + slots.first;
    copy_word_async(reinterpret_cast<int*>(visible) + word, reinterpret_cast<const int*>(spans) + word,
                    slots.first + word / 2 < slots.end);
  }
};

template <class Mma, int D>
struct KeyGradients {
  static constexpr int kQueries = kOnHopper<Mma> || D == 64 ? 64 : 32;
  static constexpr int kStages = kOnHopper<Mma> ? 4 : D == 64 ? 3 : 2;
  // Hopper starts a step's scores while the last step's MMAs still read their stage. Portable MMAs are done at once.
  using Pipeline = PipelineFor<Mma, kStages, kOnHopper<Mma> ? 1 : 0>;

  struct Shared {
    Tile<kRows, D> keys;
    Tile<kRows, D> values;
    Tile<kQueries, D> queries[kStages];
    Tile<kQueries, D> grad_out[kStages];
    Columns<kQueries> columns[kStages];
  };

  __device__ static void run(const Arguments& backward, Shared& shared) {
    const AnchorAttention& args = backward.forward;
    const Share share(args);
    if (share.see_any.first >= share.see_any.end) return;
    const Viewers<kQueries> tiles(args, share);
    const auto fetch_step = [&, cursor = tiles.first()](const auto&, int step, int stage) mutable {
      constexpr int kThreads = Pipeline::kCopyThreads;
      if (step == 0) {
        const KeyValueHeads<const Bf16>& source = share.own ? args.block : args.context;
        fetch<kThreads>(shared.keys, source.keys, share.keys, blockIdx.x);
        fetch<kThreads>(shared.values, source.values, share.keys, blockIdx.x);
      }
      const Span slots{cursor.slot, share.see_any.end};
      fetch<kThreads>(shared.queries[stage], args.queries, slots, cursor.head);
      fetch<kThreads>(shared.grad_out[stage], {backward.grad_out, args.heads * D}, slots, cursor.head);
      shared.columns[stage].fetch(backward, share.own, slots, cursor.head);
      cursor = tiles.after(cursor);
    };
    Pipeline::run([&](auto visit) { visit(tiles); }, fetch_step,
                  [&](const auto&, const auto& pipeline) {
                    Accumulator<D> grad_keys;
                    Accumulator<D> grad_values;
                    sum(share, tiles, shared, pipeline, grad_keys, grad_values);
                    store(backward, share, grad_keys, grad_values);
                  });
  }

  __device__ static void store(const Arguments& backward, const Share& share, Accumulator<D>& grad_keys,
                               const Accumulator<D>& grad_values) {
    for_each(grad_keys, [](float& grad, int, int) { grad *= kScale<D>; });
    if (share.own) {
      write_rows(backward.grad_block.keys, grad_keys, share.keys);
      write_rows(backward.grad_block.values, grad_values, share.keys);
    } else {
      in_turn(backward.turns + share.tile * gridDim.x + blockIdx.x, share.index, [&] {
        add_rows(backward.grad_context.keys, grad_keys, share.keys);
        add_rows(backward.grad_context.values, grad_values, share.keys);
      });
    }
  }

  template <class Steps>
  __device__ static void sum(const Share& share, const Viewers<kQueries>& tiles, const Shared& shared,
                             const Steps& pipeline, Accumulator<D>& grad_keys, Accumulator<D>& grad_values) {
    Accumulator<kQueries> weights;
    Accumulator<kQueries> grads;  // of the weights, less their mean, and then of the scores
    auto current = tiles.first();
    for (int step = 0; step < tiles.steps(); ++step, current = tiles.after(current)) {
      const int stage = pipeline.stage(step);
      const Columns<kQueries>& columns = shared.columns[stage];
      pipeline.await(step);
      Mma::assign_transposed(weights, shared.keys, shared.queries[stage]);
      Mma::template wait<1>(grad_keys, grad_values, grads);
      if (step > 0) pipeline.release(step - 1);
      for_each(grads, [&](float& grad, int, int column) { grad = -columns.mean_grads[column]; });
      Mma::add_transposed(grads, shared.values, shared.grad_out[stage]);

      Mma::template wait<1>(weights);
      if (!contains(share.see_all, {current.slot, current.slot + kQueries})) {
        for_each(weights, [&](float& score, int half, int column) {
          if (!contains(columns.visible[column], share.keys.first + row_of_thread(half))) score = -INFINITY;
        });
      }
      for_each(weights, [&](float& x, int, int column) {
        x = fast_exp2(fmaf(x, kScaleToBase2<D>, -columns.log_sum_exp[column]));
      });
      Mma::add(grad_values, Operand<kQueries>(weights), shared.grad_out[stage]);

      Mma::template wait<1>(grads);
      for_each(grads, weights, [](float& grad, float weight, int, int) { grad *= weight; });
      Mma::add(grad_keys, Operand<kQueries>(grads), shared.queries[stage]);
    }
    Mma::template wait<0>(grad_keys, grad_values);
    if (tiles.steps() > 0) pipeline.release(tiles.steps() - 1);
  }
};

}  // namespace
}  // namespace blockdraft::kernels::attention

void blockdraft::kernels::run(const AnchorAttentionKeyGradients& arguments, Stream stream) {
  using namespace attention;
  const AnchorAttention& args = arguments.forward;
  const int tiles = tiles_of(args.tokens, kRows) * shares_of(args) + tiles_of(args.blocks * args.block_size, kRows);
  launch_tiles<KeyGradients, 64, 128>(args, dim3(args.kv_heads, tiles), arguments, stream);
}
