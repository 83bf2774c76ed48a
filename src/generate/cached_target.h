// A target with its caches: the keys, values and recurrent states of the sequences that it is decoding.
#pragma once

#include "generate/stage_caches.h"

namespace blockdraft {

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

class CachedTarget {
 public:
  CachedTarget(const Target& target, const CacheSize& size, std::vector<int64_t> taps = {});

  /// Runs the chunks, which are of different sequences, in one pass. A step that is one node wide may share it.
  Prefilled prefill(std::span<const Chunk> chunks, const std::optional<ops::Step>& step = {});

  /// The same for one chunk, with no logits. It runs only the layers that `request` needs, which must not change.
  TargetOutput extend(const Chunk& chunk, const OutputRequest& request);

  /// A step that is one node wide enters the caches at once. After any other, call `keep`.
  Stepped step(const ops::Step& step, const Graph::Switch& on_switch = Graph::switch_now);

  /// Caches one path, [S, kPathLength], through each tree of the last step. The caller advances the lengths.
  void keep(const ops::Step& step, const Tensor& paths, const Graph::Switch& on_switch = Graph::switch_now);

  /// Gives a sequence the recurrent states and the windows of another, if the page tables are as they were at first.
  void copy_states(int32_t from, int32_t to) const;

  /// That of the full layers, which a drafter's cache shares.
  const Tensor& page_table() const { return stages_.front().full.page_table; }
  const std::vector<StageCaches>& stages() const { return stages_; }

 private:
  struct Prefill {
    std::span<const Chunk> chunks;
    std::optional<ops::Step> step;
  };

  /// The tokens are padded for the pass, and the outputs are not.
  TargetOutput forward(const Tensor& tokens, const Tensor& positions, PrefillMixer& first_mixer, const Prefill& prefill,
                       const OutputRequest& request) const;

  const Target& target_;
  at::Device device_;
  OutputRequest request_;
  std::vector<StageCaches> stages_;
};

}  // namespace blockdraft
