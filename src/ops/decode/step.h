// One step of decoding: each of S sequences brings a tree of W new tokens. A lone token and a chain are trees too.
#pragma once

#include "kernels/decode/step.h"
#include "ops/backend.h"

namespace blockdraft::ops {

using kernels::kPathLength;

/// All int32. Node 0 is the root, and parents come before their children.
struct Tree {
  Tensor tokens;  // [S, W]
  Tensor depths;  // [S, W]
  Tensor paths;   // [S, W, kPathLength]: the nodes from the root down to this one, then -1

  int64_t sequences() const { return depths.size(0); }
  int64_t width() const { return depths.size(1); }
  Tree first(int64_t count) const {
    return {tokens.narrow(0, 0, count), depths.narrow(0, 0, count), paths.narrow(0, 0, count)};
  }
};

/// The tree in which each node is the child of the one before, and holds `token`.
Tree chain(int64_t sequences, int64_t width, at::Device device, int32_t token = 0);

/// Which sequences of the caches a step works on, and how long they are. The host knows only the shapes, so a captured
/// step can be launched on any sequences.
struct Places {
  Tensor sequences;   // [S] int32: the index of each sequence in the caches
  Tensor lengths;     // [S] int32: the tokens that the caches hold
  Tensor page_table;  // [max_sequences, any] int32: the pages of each sequence's keys and values, in order
};

struct Step {
  Places places;
  Tree tree;
  /// Optional, [S] int32: updates that each one's recurrent states still lack, or kPaddingRow; see `cached_delta`.
  Tensor deferred;

  /// [S * W] int32.
  Tensor positions() const;
  /// [S, W, W] bool: [s, i, j] says whether node j is node i or an ancestor of it.
  Tensor ancestry() const;
  kernels::Step for_kernel() const;
};

}  // namespace blockdraft::ops
