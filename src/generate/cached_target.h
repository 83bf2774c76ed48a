// A target with its caches: the keys, values and recurrent states of the sequences that it is decoding.
#pragma once

#include <optional>

#include "generate/cache_size.h"
#include "generate/request.h"
#include "ops/decode/cached_delta.h"

namespace blockdraft {

/// Some tokens of a prompt.
struct Chunk {
  Tokens tokens;
  int32_t sequence = 0;  // its index in the caches
  int32_t start = 0;     // the tokens before these, which the caches hold. With none the sequence starts afresh
};

/// In each, the sequences of the step come first, and then the chunks.
struct Prefilled {
  Tensor taps;         // [tokens, taps * H]
  ops::Places tokens;  // of each of those
  Tensor logits;       // [sequences, V], after each one's last token
  ops::Places last;    // of those last tokens
};

struct Stepped {
  Tensor taps;    // [S * W, taps * H]
  Tensor logits;  // [S * W, V]
};

/// The parts end to end, with zeros up to `rows` rows.
Tensor padded(const std::vector<Tensor>& parts, int64_t rows);

class CachedTarget {
 public:
  /// At first the page table gives each sequence pages of its own, as far as there are enough.
  CachedTarget(const Target& target, const CacheSize& size, std::vector<int64_t> taps = {});

  /// Runs the chunks, which are of different sequences, in one pass. A step that is one node wide may share it.
  Prefilled prefill(std::span<const Chunk> chunks, const std::optional<ops::Step>& step = {});

  /// The same for one chunk, with no logits. It runs only the layers that `request` needs, which must not change.
  TargetOutput extend(const Chunk& chunk, const OutputRequest& request);

  /// A step that is one node wide enters the caches at once. After any other, call `keep`.
  Stepped step(const ops::Step& step);

  /// Caches one path, [S, kPathLength], through each tree of the last step. The caller advances the lengths.
  void keep(const ops::Step& step, const Tensor& paths);

  const Tensor& page_table() const { return page_table_; }
  const Tensor& key_values() const { return key_values_; }
  const ops::DeltaCache& delta() const { return delta_; }

 private:
  class StepMixer;
  class PrefillMixer;

  /// The tokens are padded for the pass, and the outputs are not.
  TargetOutput forward(const Tensor& tokens, const Tensor& positions, PrefillMixer& mixer,
                       const OutputRequest& request) const;

  const Target& target_;
  const ops::Backend& backend_;
  OutputRequest request_;
  Tensor page_table_;
  Tensor key_values_;
  ops::DeltaCache delta_;
};

}  // namespace blockdraft
