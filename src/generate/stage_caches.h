// The keys, values and recurrent states of one stage's layers, and the mixers that read and write them.
#pragma once

#include <map>
#include <optional>

#include "generate/cache_size.h"
#include "generate/request.h"
#include "ops/decode/cached_delta.h"
#include "ops/recurrent/resumed_delta.h"

namespace blockdraft {

/// Some tokens of a prompt.
struct Chunk {
  Tokens tokens;
  int32_t sequence = 0;  // its index in the caches
  int32_t start = 0;     // the tokens before these, which the caches hold. With none the sequence starts afresh
};

/// The parts end to end, with zeros up to `rows` rows.
Tensor padded(const std::vector<Tensor>& parts, int64_t rows);

/// The keys and values of a KvGroup.
struct PagedLayers {
  Tensor page_table;  // [sequences, pages_per_sequence] int32
  Tensor key_values;

  ops::Places locate(const ops::Places& places) const { return {places.sequences, places.lengths, page_table}; }
};

/// On the stage's device. All stages of a target have equal page tables.
struct StageCaches {
  /// At first each sequence has pages of its own, as far as there are enough. In sliding layers it goes round and round
  /// its share of them.
  StageCaches(const TargetConfig& target, const Stage& stage, const CacheSize& size);

  const PagedLayers& layers(bool slides) const { return slides ? sliding : full; }
  /// The place of one of the target's layers in the cache of its kind.
  int64_t index_of(int64_t layer) const { return config.index_in_kind(layer - first_layer); }

  /// Caches one path, [S, kPathLength], through each tree of the last step.
  void keep(const ops::Step& step, const Tensor& paths) const;

  const ops::Backend& backend;
  int64_t first_layer;
  TargetConfig config;  // with only this stage's layers
  PagedLayers full;
  PagedLayers sliding;
  ops::DeltaCache delta;
};

class StepMixer final : public TokenMixer {
 public:
  StepMixer(const StageCaches& caches, ops::Step step) : caches_(caches), step_(std::move(step)) {}

  ops::Activation attend(int64_t layer, const Tensor& q, const Tensor& k, const Tensor& v,
                         const ops::AttentionPattern& pattern, ops::Scaling scaling) override;
  ops::Activation recur(int64_t layer, const ops::DeltaInputs& inputs, const ops::DeltaWeights& weights,
                        ops::Scaling scaling) override;

 private:
  const StageCaches& caches_;
  ops::Step step_;
};

/// Its tokens are those of the step, those of the chunks, and then any padding.
class PrefillMixer final : public TokenMixer {
 public:
  PrefillMixer(const StageCaches& caches, std::span<const Chunk> chunks, const std::optional<ops::Step>& step);

  const ops::Places& places() const { return places_; }
  /// [chunks] int32: where in the pass each one's last token lies.
  Tensor last_tokens() const { return rows_.row_bounds.slice(0, 1).add(stepped_ - 1); }

  ops::Activation attend(int64_t layer, const Tensor& q, const Tensor& k, const Tensor& v,
                         const ops::AttentionPattern& pattern, ops::Scaling scaling) override;
  ops::Activation recur(int64_t layer, const ops::DeltaInputs& inputs, const ops::DeltaWeights& weights,
                        ops::Scaling scaling) override;

 private:
  /// The chunks with what they see of the tokens before them.
  struct Context {
    ops::Places places;
    ops::Packing rows;
  };

  /// As `attend`, for the chunks' own tokens.
  ops::Activation attend_in_chunks(int64_t layer, const Tensor& q, const Tensor& k, const Tensor& v,
                                   const ops::AttentionPattern& pattern, ops::Scaling scaling);
  const Context& context_within(int64_t window);
  const ops::ResumedRows& resumed_rows(int64_t pass_tokens);

  const StageCaches& caches_;
  const ops::Backend& backend_;
  std::optional<StepMixer> step_;
  int64_t stepped_;
  std::span<const Chunk> chunks_;
  ops::Places places_;
  int64_t count_;
  ops::Packing rows_;
  std::map<int64_t, Context> contexts_;  // by the window
  std::optional<ops::ResumedRows> resumed_;
};

}  // namespace blockdraft
