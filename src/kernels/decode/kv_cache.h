// Copies to and from a cache of keys and values, [layers, 2, pages, kv heads, kPageTokens, head size].
#pragma once

#include "kernels/decode/step.h"

namespace blockdraft::kernels {

constexpr int kPageTokens = 64;

/// Where the tokens of each sequence lie in a cache.
struct KvLayout {
  const int32_t* page_table;  // [max_sequences, pages_per_sequence]
  int pages_per_sequence;
  int pages;
  int kv_heads;
  int head_size;  // a multiple of 8

  /// The elements of one layer's keys, after which come its values, and then the next layer's keys.
  constexpr int64_t plane() const { return int64_t{pages} * kv_heads * kPageTokens * head_size; }

  /// Within a plane.
  constexpr int64_t offset(int64_t sequence, int head, int position) const {
    const int64_t page = page_table[sequence * pages_per_sequence + position / kPageTokens];
    return ((page * kv_heads + head) * kPageTokens + position % kPageTokens) * head_size;
  }
};

struct StoreKeyValues {
  Bf16* layer;
  KvLayout layout;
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

struct ReadKeyValues {
  const Bf16* layer;
  KvLayout layout;
  const int32_t* sequences;  // [tokens]
  const int32_t* positions;
  Bf16* keys;  // [tokens, kv heads, head size]
  Bf16* values;
  int tokens;
};
void run(const ReadKeyValues& arguments, Stream stream);

struct KeepPath {
  Bf16* cache;
  KvLayout layout;
  int layers;
  const int32_t* sequences;
  const int32_t* lengths;
  const int32_t* paths;  // [batch_size, kPathLength]
  int batch_size;
};
void run(const KeepPath& arguments, Stream stream);

}  // namespace blockdraft::kernels
