// How attention is cut into tiles: a tile of queries, and the tiles of keys that any of them sees.
//
// The queries of one KV head form the rows of a matrix, ordered by query token and then by head. Neighbouring rows see
// nearly the same keys, so only the first and last tiles of keys need masking. The query tokens are the slots of the
// drafted blocks in anchor attention, and the packed tokens in causal attention. A Mask defines what each sees:
//
//   Arguments                   with queries, context, out, heads, kv_heads and options
//   kQuantises                  whether the forward pass writes args.quantised in place of args.out
//   query_tokens(args)          how many there are
//   own_keys(args)              the keys and values of the query tokens themselves
//   seen_by(args, token)        the keys that one query token sees, as a Visible
//   seen_by_any(args, tokens)   a Visible that covers those of a span of query tokens
//   log_sum_exp(args)           where to store it for the backward pass, or null
//   sinks(args)                 the logit of each head's sink, or null
#pragma once

#include "kernels/attention/common.cuh"

namespace blockdraft::kernels::attention {

struct Visible {
  Span tokens;  // of the context
  Span slots;
};

/// One row of a tile of queries. Rows past the last query repeat it, and are not `real`.
struct Query {
  bool real;
  int token;
  int head;

  template <int D, class T>
  __device__ T* in(const Heads<T>& heads) const {
    return head_at<D>(heads, token, head);
  }

  /// Its index in [query tokens, heads].
  __device__ int64_t index(int heads) const { return int64_t{token} * heads + head; }
};

template <class Mask, int Rows = kRows>
class QueryTile {
 public:
  using Arguments = typename Mask::Arguments;

  __host__ __device__ static int rows(const Arguments& args) { return Mask::query_tokens(args) * group(args); }
  __host__ __device__ static int count(const Arguments& args) { return tiles_of(rows(args), Rows) * args.kv_heads; }

  /// On Hopper the thread blocks are persistent, so that one tile's copies overlap another's MMAs.
  static int thread_blocks(const Arguments& args) {
    return args.options.hopper ? std::min(count(args), args.options.multiprocessors) : count(args);
  }

  /// Calls `visit(index)` for this thread block's tiles. Tiles get steadily cheaper with their index, so they are
  /// assigned in zigzag order (0 to n - 1, then n - 1 to 0), which balances the work.
  template <class Visit>
  __device__ static void deal(const Arguments& args, Visit visit) {
    for (int index = blockIdx.x, end = gridDim.x; index < count(args); index = 2 * end - 1 - index, end += gridDim.x) {
      visit(index);
    }
  }

  /// Later queries see more keys, so their tiles have the lower indices and start first.
  __device__ QueryTile(const Arguments& args, int index)
      : args_(args),
        kv_head_(index % args.kv_heads),
        first_row_((tiles_of(rows(args), Rows) - 1 - index / args.kv_heads) * Rows) {}

  __device__ int kv_head() const { return kv_head_; }

  __device__ Span tokens() const {
    return {first_row_ / group(args_), tiles_of(min(first_row_ + Rows, rows(args_)), group(args_))};
  }

  __device__ Query operator[](int row) const {
    const int last = rows(args_) - 1;
    const int clamped = min(first_row_ + row, last);
    return {first_row_ + row <= last, clamped / group(args_), kv_head_ * group(args_) + clamped % group(args_)};
  }

 private:
  __host__ __device__ static int group(const Arguments& args) { return args.heads / args.kv_heads; }

  const Arguments& args_;
  int kv_head_;
  int first_row_;
};

/// The tiles of keys that one tile of queries sees: those of its own blocks, then those of the context. As a task of a
/// pipeline it has a step for each tile, and `Extra` steps more.
template <class Mask, int Keys, int Extra = 0, int Rows = kRows>
class KeyTiles {
 public:
  using Arguments = typename Mask::Arguments;

  /// The `for_each_task` argument of Pipeline::run.
  __device__ static auto of_thread_block(const Arguments& args) {
    return [&args](auto visit) { QueryTile<Mask, Rows>::deal(args, [&](int index) { visit(KeyTiles(args, index)); }); };
  }

  __device__ const QueryTile<Mask, Rows>& queries() const { return queries_; }
  __device__ int count() const { return count_; }
  __device__ int steps() const { return count_ + Extra; }

  template <int Threads, int D>
  __device__ void fetch_keys(Tile<Keys, D>& destination, int tile) const {
    fetch<Threads>(destination, source(tile).keys, rest(tile), queries_.kv_head());
  }

  template <int Threads, int D>
  __device__ void fetch_values(Tile<Keys, D>& destination, int tile) const {
    fetch<Threads>(destination, source(tile).values, rest(tile), queries_.kv_head());
  }

  /// Sets the scores of the keys that a thread's two queries do not see to minus infinity.
  __device__ void hide(Accumulator<Keys>& scores, const Visible (&visible)[2], int tile) const {
    const int first = rest(tile).first;
    const bool own = is_own(tile);
    const Span seen[2] = {own ? visible[0].slots : visible[0].tokens, own ? visible[1].slots : visible[1].tokens};
    const Span keys{first, first + Keys};
    if (__all_sync(~0u, contains(seen[0], keys) && contains(seen[1], keys))) return;
    for_each(scores, [&](float& score, int half, int column) {
      if (!contains(seen[half], first + column)) score = -INFINITY;
    });
  }

 private:
  __device__ KeyTiles(const Arguments& args, int index)
      : args_(args),
        queries_(args, index),
        seen_(Mask::seen_by_any(args, queries_.tokens())),
        own_tiles_(tiles_of(seen_.slots.end - seen_.slots.first, Keys)),
        count_(own_tiles_ + tiles_of(seen_.tokens.end - seen_.tokens.first, Keys)) {}

  __device__ bool is_own(unsigned tile) const { return tile < static_cast<unsigned>(own_tiles_); }

  __device__ const KeyValueHeads<const Bf16>& source(int tile) const {
    return is_own(tile) ? Mask::own_keys(args_) : args_.context;
  }

  /// From the tile's first key to the last of its source.
  __device__ Span rest(int tile) const {
    if (is_own(tile)) return {seen_.slots.first + tile * Keys, seen_.slots.end};
    return {seen_.tokens.first + (tile - own_tiles_) * Keys, seen_.tokens.end};
  }

  const Arguments& args_;
  QueryTile<Mask, Rows> queries_;
  Visible seen_;
  int own_tiles_;
  int count_;
};

}  // namespace blockdraft::kernels::attention
