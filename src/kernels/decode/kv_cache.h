// Writes to a cache of keys and values, [layers, 2, slots, kv heads, capacity, head size].
#pragma once

#include "kernels/decode/step.h"

namespace blockdraft::kernels {

struct KvShape {
  int slots;
  int kv_heads;
  int capacity;
  int head_size;  // a multiple of 8

  /// Of a head's first key within a layer. Its values lie `slots` slots further on.
  constexpr int64_t offset(int64_t slot, int head) const { return (slot * kv_heads + head) * capacity * head_size; }
};

struct StoreKeyValues {
  Bf16* layer;
  KvShape shape;
  const Bf16* keys;  // [sequences * width, kv heads, head size]
  const Bf16* values;
  int64_t key_stride;
  int64_t value_stride;
  const int32_t* slots;
  const int32_t* lengths;
  int sequences;
  int width;
};
void run(const StoreKeyValues& arguments, Stream stream);

struct KeepPath {
  Bf16* cache;
  KvShape shape;
  int layers;
  const int32_t* slots;
  const int32_t* lengths;
  const int32_t* paths;  // [sequences, kPathLength]
  int sequences;
};
void run(const KeepPath& arguments, Stream stream);

}  // namespace blockdraft::kernels
