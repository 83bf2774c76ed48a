// The Mask (see query_tile.cuh) of the drafter: a slot sees its own block, and its row's tokens before the anchor.
#pragma once

#include "kernels/attention/anchor_attention.h"
#include "kernels/attention/query_tile.cuh"

namespace blockdraft::kernels::attention {

/// The slots of the blocks that `slots` touches.
__device__ inline Span whole_blocks(Span slots, int block_size) {
  return {slots.first / block_size * block_size, tiles_of(slots.end, block_size) * block_size};
}

struct AnchorMask {
  using Arguments = AnchorAttention;
  static constexpr bool kQuantises = false;

  __host__ __device__ static int query_tokens(const Arguments& args) { return args.blocks * args.block_size; }
  __device__ static const KeyValueHeads<const Bf16>& own_keys(const Arguments& args) { return args.block; }
  __device__ static float* log_sum_exp(const Arguments& args) { return args.log_sum_exp; }
  __device__ static const float* sinks(const Arguments&) { return nullptr; }

  __device__ static Visible seen_by(const Arguments& args, int slot) {
    const int block = slot / args.block_size;
    const int first_slot = block * args.block_size;
    const int anchor = args.anchors[block];
    return {.tokens = {max(args.row_starts[block], anchor + slot - first_slot - args.window + 1), anchor},
            .slots = {max(first_slot, slot - args.window + 1),
                      args.causal ? slot + 1 : min(first_slot + args.block_size, slot + args.window)}};
  }

  __device__ static Visible seen_by_any(const Arguments& args, Span slots) {
    const Span own = whole_blocks(slots, args.block_size);
    return {.tokens = {seen_by(args, own.first).tokens.first, args.anchors[own.end / args.block_size - 1]},
            .slots = own};
  }
};

}  // namespace blockdraft::kernels::attention
