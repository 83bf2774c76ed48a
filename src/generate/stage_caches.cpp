#include "generate/stage_caches.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>

#include "base/arithmetic.h"
#include "base/transfer.h"
#include "ops/attention/resumed_attention.h"
#include "ops/decode/cached_attention.h"

namespace blockdraft {
namespace {

/// The places of each chunk's own tokens, after those of up to `earlier` tokens before it.
ops::Places places_of(std::span<const Chunk> chunks, int32_t earlier, const Tensor& page_table) {
  std::vector<int32_t> sequences;
  std::vector<int32_t> positions;
  for (const Chunk& chunk : chunks) {
    for (int32_t at = std::max(chunk.start - earlier, 0); at < chunk.start + std::ssize(chunk.tokens); ++at) {
      sequences.push_back(chunk.sequence);
      positions.push_back(at);
    }
  }
  return {upload(sequences, page_table.device()), upload(positions, page_table.device()), page_table};
}

PagedLayers new_layers(const ops::Backend& backend, const KvGroup& group, int64_t pages, const Tensor& page_table) {
  return {page_table.remainder(pages),
          ops::new_kv_cache(backend, group.layers, pages, group.kv_heads, group.head_size)};
}

/// Sequence s has the pages from s * `share` on, and after `share` of them the first again.
Tensor pages_in_turn(const ops::Backend& backend, const CacheSize& size, int64_t share) {
  const auto count = [&](int64_t end) { return at::arange(end, backend.tensor_options().dtype(at::kInt)); };
  return count(size.sequences).unsqueeze(1).mul(share).add(count(size.pages_per_sequence).remainder(share));
}

}  // namespace

Tensor padded(const std::vector<Tensor>& parts, int64_t rows) {
  std::vector<Tensor> all = parts;
  std::vector<int64_t> shape = parts[0].sizes().vec();
  shape[0] = rows;
  for (const Tensor& part : parts) shape[0] -= part.size(0);
  if (shape[0] > 0) all.push_back(parts[0].new_zeros(shape));
  return all.size() == 1 ? all[0] : at::cat(all);
}

StageCaches::StageCaches(const TargetConfig& target, const Stage& stage, const CacheSize& size)
    : backend(*stage.backend()),
      first_layer(stage.layers().first),
      config(with_only(stage.layers(), target)),
      full(new_layers(backend, config.kv_group(/*sliding=*/false), size.pages,
                      pages_in_turn(backend, size, size.pages_per_sequence))),
      sliding(new_layers(backend, config.kv_group(/*sliding=*/true), size.window_pages,
                         pages_in_turn(backend, size, ceil_div(size.window_pages, size.sequences)))),
      delta(backend, config.delta_shape(), config.layers_with<DeltaNetSpec>(), size.sequences, size.tree_nodes) {}

void StageCaches::keep(const ops::Step& step, const Tensor& paths) const {
  for (const PagedLayers* layers : {&full, &sliding}) {
    if (layers->key_values.size(0) > 0) ops::keep_path(backend, layers->key_values, layers->locate(step.places), paths);
  }
  if (delta.states.size(0) > 0) ops::fold_path(backend, delta, step, paths);
}

ops::Activation StepMixer::attend(int64_t layer, const Tensor& q, const Tensor& k, const Tensor& v,
                                  const ops::AttentionPattern& pattern, ops::Scaling /*scaling*/) {
  const PagedLayers& layers = caches_.layers(pattern.window > 0);
  const Tensor cached = layers.key_values[caches_.index_of(layer)];
  const ops::Step step{layers.locate(step_.places), step_.tree};
  ops::store_key_values(caches_.backend, cached, step.places, {k, v});
  return ops::cached_attention(caches_.backend, q, cached, step, {.window = pattern.window, .causal = true},
                               pattern.sinks)
      .flatten(1);
}

ops::Activation StepMixer::recur(int64_t layer, const ops::DeltaInputs& inputs, const ops::DeltaWeights& weights,
                                 ops::Scaling scaling) {
  return ops::cached_delta(caches_.backend, inputs, weights, caches_.delta, caches_.index_of(layer), step_, scaling);
}

PrefillMixer::PrefillMixer(const StageCaches& caches, std::span<const Chunk> chunks,
                           const std::optional<ops::Step>& step)
    : caches_(caches),
      backend_(caches.backend),
      stepped_(step ? step->tree.sequences() : 0),
      chunks_(chunks),
      places_(places_of(chunks, /*earlier=*/0, caches.full.page_table)),
      count_(places_.sequences.size(0)) {
  if (step) step_.emplace(caches, *step);
  std::vector<int64_t> lengths;
  for (const Chunk& chunk : chunks) {
    lengths.push_back(std::ssize(chunk.tokens));
    if (chunk.start == 0) caches.delta.clear(chunk.sequence);
  }
  rows_ = ops::packing_of(lengths, backend_.device());
}

ops::Activation PrefillMixer::attend(int64_t layer, const Tensor& q, const Tensor& k, const Tensor& v,
                                     const ops::AttentionPattern& pattern, ops::Scaling scaling) {
  const auto of_step = [&](const Tensor& tokens) { return tokens.narrow(0, 0, stepped_); };
  const auto own = [&](const Tensor& tokens) { return tokens.narrow(0, stepped_, count_); };
  if (count_ == q.size(0)) return attend_in_chunks(layer, q, k, v, pattern, scaling);
  std::vector<Tensor> parts;
  if (step_)
    parts.push_back(step_->attend(layer, of_step(q), of_step(k), of_step(v), pattern, ops::Scaling::kNone).values);
  parts.push_back(attend_in_chunks(layer, own(q), own(k), own(v), pattern, ops::Scaling::kNone).values);
  return padded(parts, q.size(0));
}

ops::Activation PrefillMixer::attend_in_chunks(int64_t layer, const Tensor& q, const Tensor& k, const Tensor& v,
                                               const ops::AttentionPattern& pattern, ops::Scaling scaling) {
  const PagedLayers& layers = caches_.layers(pattern.window > 0);
  const Tensor cached = layers.key_values[caches_.index_of(layer)];
  ops::store_key_values(backend_, cached, layers.locate(places_), {k, v});
  if (std::ranges::max(chunks_, {}, &Chunk::start).start == 0) {
    return ops::causal_attention(backend_, q, k, v, rows_, pattern, scaling);
  }
  const Context& context = context_within(pattern.window);
  const ops::KeyValues seen = ops::read_key_values(backend_, cached, context.places);
  return ops::resumed_attention(backend_, q, rows_, seen, context.rows, pattern, scaling);
}

ops::Activation PrefillMixer::recur(int64_t layer, const ops::DeltaInputs& inputs, const ops::DeltaWeights& weights,
                                    ops::Scaling scaling) {
  const int64_t index = caches_.index_of(layer);
  const Tensor stepped =
      step_ ? step_->recur(layer, inputs.narrow(0, stepped_), weights, ops::Scaling::kNone).values : Tensor();
  ops::Activation out = ops::resume_gated_delta(backend_, inputs, weights, resumed_rows(inputs.z.size(0)),
                                                caches_.delta.states[index], caches_.delta.recent[index], scaling);
  if (step_) ops::overwrite_first_rows(backend_, out, stepped);
  return out;
}

const ops::ResumedRows& PrefillMixer::resumed_rows(int64_t pass_tokens) {
  if (resumed_) return *resumed_;
  std::vector<int64_t> lengths;
  std::vector<int32_t> sequences;
  for (const Chunk& chunk : chunks_) {
    lengths.push_back(std::ssize(chunk.tokens));
    sequences.push_back(chunk.sequence);
  }
  return resumed_.emplace(lengths, sequences, caches_.delta.shape.conv_taps, backend_.device(), /*before=*/stepped_,
                          /*after=*/pass_tokens - stepped_ - count_);
}

const PrefillMixer::Context& PrefillMixer::context_within(int64_t window) {
  const auto [entry, is_new] = contexts_.try_emplace(window);
  if (!is_new) return entry->second;
  const int32_t earlier = window > 0 ? static_cast<int32_t>(window - 1) : INT32_MAX;
  std::vector<int64_t> lengths;
  for (const Chunk& chunk : chunks_) lengths.push_back(std::min(chunk.start, earlier) + std::ssize(chunk.tokens));
  return entry->second = {places_of(chunks_, earlier, caches_.layers(window > 0).page_table),
                          ops::packing_of(lengths, backend_.device())};
}

}  // namespace blockdraft
