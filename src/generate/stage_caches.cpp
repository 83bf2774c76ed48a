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

Tensor StepMixer::attend(int64_t layer, const Tensor& q, const Tensor& k, const Tensor& v,
                         const ops::AttentionPattern& pattern) {
  const PagedLayers& layers = caches_.layers(pattern.window > 0);
  const Tensor cached = layers.key_values[caches_.index_of(layer)];
  const ops::Step step{layers.locate(step_.places), step_.tree};
  ops::store_key_values(caches_.backend, cached, step.places, {k, v});
  return ops::cached_attention(caches_.backend, q, cached, step, {.window = pattern.window, .causal = true},
                               pattern.sinks);
}

ops::Activation StepMixer::recur(int64_t layer, const ops::DeltaInputs& inputs, const ops::DeltaWeights& weights,
                                 ops::Scaling /*scaling*/) {
  return ops::cached_delta(caches_.backend, inputs, weights, caches_.delta, caches_.index_of(layer), step_);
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
  std::vector<int32_t> sequences;
  for (const Chunk& chunk : chunks) {
    lengths.push_back(std::ssize(chunk.tokens));
    sequences.push_back(chunk.sequence);
    if (chunk.start == 0) caches.delta.clear(chunk.sequence);
  }
  const at::Device device = backend_.device();
  rows_ = ops::packing_of(lengths, device);
  if (caches.delta.states.size(0) > 0) resumed_.emplace(lengths, sequences, caches.delta.shape.conv_taps, device);
}

Tensor PrefillMixer::attend(int64_t layer, const Tensor& q, const Tensor& k, const Tensor& v,
                            const ops::AttentionPattern& pattern) {
  const auto of_step = [&](const Tensor& tokens) { return tokens.narrow(0, 0, stepped_); };
  const auto own = [&](const Tensor& tokens) { return tokens.narrow(0, stepped_, count_); };
  const PagedLayers& layers = caches_.layers(pattern.window > 0);
  const Tensor cached = layers.key_values[caches_.index_of(layer)];
  std::vector<Tensor> parts;
  if (step_) parts.push_back(step_->attend(layer, of_step(q), of_step(k), of_step(v), pattern));
  ops::store_key_values(backend_, cached, layers.locate(places_), {own(k), own(v)});
  if (std::ranges::max(chunks_, {}, &Chunk::start).start == 0) {
    parts.push_back(ops::causal_attention(backend_, own(q), own(k), own(v), rows_, pattern));
  } else {
    const Context& context = context_within(pattern.window);
    const ops::KeyValues seen = ops::read_key_values(backend_, cached, context.places);
    parts.push_back(ops::resumed_attention(backend_, own(q), rows_, seen, context.rows, pattern));
  }
  return padded(parts, q.size(0));
}

ops::Activation PrefillMixer::recur(int64_t layer, const ops::DeltaInputs& inputs, const ops::DeltaWeights& weights,
                                    ops::Scaling /*scaling*/) {
  const int64_t index = caches_.index_of(layer);
  std::vector<Tensor> parts;
  if (step_) parts.push_back(step_->recur(layer, inputs.narrow(0, stepped_), weights, ops::Scaling::kNone).values);
  parts.push_back(ops::resume_gated_delta(backend_, inputs.narrow(stepped_, count_), weights, *resumed_,
                                          caches_.delta.states[index], caches_.delta.recent[index]));
  return padded(parts, inputs.z.size(0));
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
