// A thread block's queries, and the tiles of keys that any of them sees.
//
// The queries of one KV head are rows, ordered by slot and then by head. Neighbouring rows see nearly the same keys, so
// only the tiles at either end hide any. A Mask says who sees whom:
//
//   Arguments                   with queries, context, out, heads and kv_heads
//   slots(args)                 how many places have queries
//   own_keys(args)              the keys and values at those places
//   seen_by(args, slot)         a Visible
//   seen_by_any(args, slots)    one that covers those of all the slots
//   log_sum_exp(args)           where to keep it, or null
#pragma once

#include "kernels/attention/common.cuh"

namespace blockdraft::kernels::attention {

struct Visible {
  Span tokens;  // of the context
  Span slots;
};

template <class Mask>
__host__ __device__ int query_rows(const typename Mask::Arguments& args) {
  return Mask::slots(args) * (args.heads / args.kv_heads);
}

template <class Mask>
int query_tiles(const typename Mask::Arguments& args) {
  return tiles_of(query_rows<Mask>(args), kRows);
}

/// Later queries see more, so they start first.
__device__ inline int first_query_row() { return (gridDim.y - 1 - blockIdx.y) * kRows; }

/// One of a thread's two rows. Rows past the last repeat it.
template <class Mask>
struct Query {
  using Arguments = typename Mask::Arguments;

  bool real;
  int slot;
  int head;
  Visible seen;

  __device__ Query(const Arguments& args, int half) {
    const int group = args.heads / args.kv_heads;
    const int wanted = first_query_row() + row_of_thread(half);
    const int row = min(wanted, query_rows<Mask>(args) - 1);
    real = row == wanted;
    slot = row / group;
    head = blockIdx.x * group + row % group;
    seen = Mask::seen_by(args, slot);
  }

  /// Its place in [slots, heads].
  __device__ int64_t index(const Arguments& args) const { return int64_t{slot} * args.heads + head; }
};

/// The slots' own keys come first, then the context.
template <class Mask, int Keys>
class KeyTiles {
 public:
  using Arguments = typename Mask::Arguments;

  __device__ explicit KeyTiles(const Arguments& args) : args_(args) {
    const int group = args.heads / args.kv_heads;
    const int last_row = min(first_query_row() + kRows, query_rows<Mask>(args)) - 1;
    seen_ = Mask::seen_by_any(args, {first_query_row() / group, last_row / group + 1});
    own_tiles_ = tiles_of(seen_.slots.end - seen_.slots.first, Keys);
    count_ = own_tiles_ + tiles_of(seen_.tokens.end - seen_.tokens.first, Keys);
  }

  __device__ int count() const { return count_; }

  template <int Threads, int D>
  __device__ void fetch_keys(Tile<Keys, D>& destination, int tile) const {
    fetch<Threads>(destination, source(tile).keys, rest(tile), blockIdx.x);
  }

  template <int Threads, int D>
  __device__ void fetch_values(Tile<Keys, D>& destination, int tile) const {
    fetch<Threads>(destination, source(tile).values, rest(tile), blockIdx.x);
  }

  /// Sets the scores of the keys that a query does not see to minus infinity.
  __device__ void hide(Accumulator<Keys>& scores, const Query<Mask> (&queries)[2], int tile) const {
    const int first = rest(tile).first;
    const bool own = is_own(tile);
    const Span seen[2] = {own ? queries[0].seen.slots : queries[0].seen.tokens,
                          own ? queries[1].seen.slots : queries[1].seen.tokens};
    const Span keys{first, first + Keys};
    if (__all_sync(~0u, contains(seen[0], keys) && contains(seen[1], keys))) return;
    for_each(scores, [&](float& score, int half, int column) {
      if (!contains(seen[half], first + column)) score = -INFINITY;
    });
  }

 private:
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
  Visible seen_;
  int own_tiles_;
  int count_;
};

}  // namespace blockdraft::kernels::attention
