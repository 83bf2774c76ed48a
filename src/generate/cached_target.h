// A target with its caches: the keys, values and recurrent states of the sequences that it is decoding.
#pragma once

#include <span>

#include "ops/decode/cached_delta.h"
#include "target/target.h"

namespace blockdraft {

struct CacheSize {
  int64_t sequences = 1;
  int64_t capacity = 0;  // tokens of each, with the nodes of a step
  int64_t width = 1;     // nodes that each brings to a step
};

struct Admission {
  std::span<const int32_t> tokens;
  int32_t sequence = 0;  // its index in the caches
};

struct Prefilled {
  Tensor taps;       // [tokens of all prompts, taps * H]
  Tensor logits;     // [prompts, V], after each one's last token
  Tensor positions;  // [prompts] int32, of those last tokens
};

struct Stepped {
  Tensor taps;    // [S * W, taps * H]
  Tensor logits;  // [S * W, V]
};

class CachedTarget {
 public:
  CachedTarget(const Target& target, const CacheSize& size, std::vector<int64_t> taps = {});

  static int64_t bytes_per_sequence(const Target& target, const CacheSize& size);

  /// Starts each sequence afresh with its prompt, all in one pass.
  Prefilled prefill(std::span<const Admission> prompts);

  /// A step that is one node wide enters the caches at once. After any other, call `keep`.
  Stepped step(const ops::Step& step);

  /// Caches one path, [S, kPathLength], through each tree of the last step. The caller advances the lengths.
  void keep(const ops::Step& step, const Tensor& paths);

 private:
  const Target& target_;
  OutputRequest request_;
  Tensor key_values_;
  ops::DeltaCache delta_;
};

/// The memory that is left for caches while passes of `tokens` tokens run.
int64_t room_for_caches(const Target& target, int64_t tokens);

/// Refuses a sequence of `tokens` tokens whose caches take more than there is room for.
void require_room(int64_t bytes, int64_t room, int64_t tokens);

}  // namespace blockdraft
