// The argument types that the attention kernels share.
#pragma once

#include "kernels/common/types.h"

namespace blockdraft::kernels {

struct AttentionOptions {
  bool hopper;
  bool narrow_tiles;  // the forward kernel takes half as many keys at a time
  int multiprocessors;
};

/// Heads of 256 and more already take few keys at a time, and have no narrower form.
constexpr bool has_narrow_tiles(int head_size) { return head_size < 256; }

/// [first, end)
struct Span {
  int first;
  int end;
};

/// [tokens, heads, head_size], with every head aligned to 16 bytes.
template <class T>
struct Heads {
  T* data;
  int64_t token_stride;
};

template <class T>
struct KeyValueHeads {
  Heads<T> keys;
  Heads<T> values;
};

}  // namespace blockdraft::kernels
