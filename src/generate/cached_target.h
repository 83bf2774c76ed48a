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

/// The keys and values of a KvGroup.
struct PagedLayers {
  Tensor page_table;  // [sequences, pages_per_sequence] int32
  Tensor key_values;

  ops::Places locate(const ops::Places& places) const { return {places.sequences, places.lengths, page_table}; }
};

class CachedTarget {
 public:
  /// At first each sequence has pages of its own, as far as there are enough. In sliding layers it goes round and round
  /// its share of them.
  CachedTarget(const Target& target, const CacheSize& size, std::vector<int64_t> taps = {});

  /// Runs the chunks, which are of different sequences, in one pass. A step that is one node wide may share it.
  Prefilled prefill(std::span<const Chunk> chunks, const std::optional<ops::Step>& step = {});

  /// The same for one chunk, with no logits. It runs only the layers that `request` needs, which must not change.
  TargetOutput extend(const Chunk& chunk, const OutputRequest& request);

  /// A step that is one node wide enters the caches at once. After any other, call `keep`.
  Stepped step(const ops::Step& step);

  /// Caches one path, [S, kPathLength], through each tree of the last step. The caller advances the lengths.
  void keep(const ops::Step& step, const Tensor& paths);

  /// Gives a sequence the recurrent states and the windows of another, if the page tables are as they were at first.
  void copy_states(int32_t from, int32_t to) const;

  /// That of the full layers, which a drafter's cache shares.
  const Tensor& page_table() const { return full_.page_table; }
  const PagedLayers& layers(bool sliding) const { return sliding ? sliding_ : full_; }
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
  PagedLayers full_;
  PagedLayers sliding_;
  ops::DeltaCache delta_;
};

}  // namespace blockdraft
