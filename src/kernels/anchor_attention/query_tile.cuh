// A thread block's queries, and the tiles of keys that any of them sees.
//
// The queries of one KV head are rows, ordered by slot and then by head. Anchors ascend, so neighbouring rows see
// nearly the same tokens, and only the tiles at either end need a mask.
#pragma once

#include "kernels/anchor_attention/common.cuh"

namespace blockdraft::kernels::anchor_attention {

__host__ __device__ inline int query_rows(const AnchorAttention& args) {
  return args.blocks * args.block_size * (args.heads / args.kv_heads);
}

inline int query_tiles(const AnchorAttention& args) { return tiles_of(query_rows(args), kRows); }

/// Later queries see more, so they start first.
__device__ inline int first_query_row() { return (gridDim.y - 1 - blockIdx.y) * kRows; }

/// One of a thread's two rows. Rows past the last repeat it.
struct Query {
  bool real;
  int slot;
  int head;
  Span tokens;  // that it sees
  Span slots;

  __device__ Query(const AnchorAttention& args, int half) {
    const int group = args.heads / args.kv_heads;
    const int wanted = first_query_row() + row_of_thread(half);
    const int row = min(wanted, query_rows(args) - 1);
    real = row == wanted;
    slot = row / group;
    head = blockIdx.x * group + row % group;
    const int block = slot / args.block_size;
    const int first_slot = block * args.block_size;
    const int anchor = args.anchors[block];
    tokens = {max(args.row_starts[block], anchor + slot - first_slot - args.window + 1), anchor};
    slots = {first_slot, args.causal ? slot + 1 : first_slot + args.block_size};
  }

  /// Its place in [slots, heads].
  __device__ int64_t index(const AnchorAttention& args) const { return int64_t{slot} * args.heads + head; }
};

/// The blocks' own slots come first, then the context.
template <int Keys>
class KeyTiles {
 public:
  __device__ explicit KeyTiles(const AnchorAttention& args) : args_(args) {
    const int group = args.heads / args.kv_heads;
    const int last_row = min(first_query_row() + kRows, query_rows(args)) - 1;
    slots_ = whole_blocks({first_query_row() / group, last_row / group + 1}, args.block_size);
    const int first_block = slots_.first / args.block_size;
    tokens_ = {max(args.row_starts[first_block], args.anchors[first_block] - args.window + 1),
               args.anchors[slots_.end / args.block_size - 1]};
    own_tiles_ = tiles_of(slots_.end - slots_.first, Keys);
    count_ = own_tiles_ + tiles_of(tokens_.end - tokens_.first, Keys);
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
  __device__ void hide(Accumulator<Keys>& scores, const Query (&queries)[2], int tile) const {
    const int first = rest(tile).first;
    const bool own = tile < own_tiles_;
    const Span seen[2] = {own ? queries[0].slots : queries[0].tokens, own ? queries[1].slots : queries[1].tokens};
    const Span keys{first, first + Keys};
    if (__all_sync(~0u, contains(seen[0], keys) && contains(seen[1], keys))) return;
    for_each(scores, [&](float& score, int half, int column) {
      if (!contains(seen[half], first + column)) score = -INFINITY;
    });
  }

 private:
  __device__ const KeyValueHeads<const Bf16>& source(int tile) const {
    return tile < own_tiles_ ? args_.block : args_.context;
  }

  /// From the tile's first key to the last of its source.
  __device__ Span rest(int tile) const {
    if (tile < own_tiles_) return {slots_.first + tile * Keys, slots_.end};
    return {tokens_.first + (tile - own_tiles_) * Keys, tokens_.end};
  }

  const AnchorAttention& args_;
  Span slots_;
  Span tokens_;
  int own_tiles_;
  int count_;
};

}  // namespace blockdraft::kernels::anchor_attention
