// What the attention kernels take.
#pragma once

#include "kernels/types.h"

namespace blockdraft::kernels {

struct AttentionCard {
  bool hopper;
  int multiprocessors;
};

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
