// Writes to a cache of keys and values, [layers, 2, max_sequences, kv heads, capacity, head size].
#pragma once

#include "kernels/decode/step.h"

namespace blockdraft::kernels {

struct KvShape {
  int max_sequences;
  int kv_heads;
  int capacity;
  int head_size;  // a multiple of 8

  /// The offset of a head's first key within a layer. For its values, add `max_sequences` to `cache_index`.
  constexpr int64_t offset(int64_t cache_index, int head) const {
    return (cache_index * kv_heads + head) * capacity * head_size;
  }
};

struct StoreKeyValues {
  Bf16* layer;
  KvShape shape;
  const Bf16* keys;  // [batch_size * width, kv heads, head size]
  const Bf16* values;
  int64_t key_stride;
  int64_t value_stride;
  const int32_t* sequences;
  const int32_t* lengths;
  int batch_size;
  int width;
};
void run(const StoreKeyValues& arguments, Stream stream);

struct KeepPath {
  Bf16* cache;
  KvShape shape;
  int layers;
  const int32_t* sequences;
  const int32_t* lengths;
  const int32_t* paths;  // [batch_size, kPathLength]
  int batch_size;
};
void run(const KeepPath& arguments, Stream stream);

}  // namespace blockdraft::kernels
