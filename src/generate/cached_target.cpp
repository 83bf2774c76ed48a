#include "generate/cached_target.h"

#include <map>

#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>

#include "base/arithmetic.h"
#include "base/transfer.h"
#include "generate/lazy_graph.h"
#include "ops/attention/resumed_attention.h"
#include "ops/decode/cached_attention.h"
#include "ops/recurrent/resumed_delta.h"

namespace blockdraft {
namespace {

constexpr int64_t kPassGranularity = 256;  // a long pass is padded to a multiple of this many tokens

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

class CachedTarget::StepMixer final : public TokenMixer {
 public:
  StepMixer(const CachedTarget& owner, const ops::Step& step) : owner_(owner), step_(step) {}

  Tensor attend(int64_t layer, const Tensor& q, const Tensor& k, const Tensor& v,
                const ops::AttentionPattern& pattern) override {
    const PagedLayers& layers = owner_.layers(pattern.window > 0);
    const Tensor cached = layers.key_values[owner_.target_.config().index_in_kind(layer)];
    const ops::Step step{layers.locate(step_.places), step_.tree};
    ops::store_key_values(owner_.backend_, cached, step.places, {k, v});
    return ops::cached_attention(owner_.backend_, q, cached, step, {.window = pattern.window, .causal = true},
                                 pattern.sinks);
  }

  Tensor recur(int64_t layer, const ops::DeltaInputs& inputs, const ops::DeltaWeights& weights) override {
    const int64_t index = owner_.target_.config().index_in_kind(layer);
    return ops::cached_delta(owner_.backend_, inputs, weights, owner_.delta_, index, step_);
  }

 private:
  const CachedTarget& owner_;
  const ops::Step& step_;
};

/// Its tokens are those of the step, those of the chunks, and then any padding.
class CachedTarget::PrefillMixer final : public TokenMixer {
 public:
  PrefillMixer(const CachedTarget& owner, std::span<const Chunk> chunks, const std::optional<ops::Step>& step)
      : owner_(owner),
        backend_(owner.backend_),
        stepped_(step ? step->tree.sequences() : 0),
        chunks_(chunks),
        places_(places_of(chunks, /*earlier=*/0, owner.page_table())),
        count_(places_.sequences.size(0)) {
    if (step) step_.emplace(owner, *step);
    std::vector<int64_t> lengths;
    std::vector<int32_t> sequences;
    for (const Chunk& chunk : chunks) {
      lengths.push_back(std::ssize(chunk.tokens));
      sequences.push_back(chunk.sequence);
      if (chunk.start == 0) owner.delta_.clear(chunk.sequence);
    }
    const at::Device device = backend_.device();
    rows_ = ops::packing_of(lengths, device);
    if (owner.delta_.states.size(0) > 0) resumed_.emplace(lengths, sequences, owner.delta_.shape.conv_taps, device);
  }

  const ops::Places& places() const { return places_; }
  /// [chunks] int32: where in the pass each one's last token lies.
  Tensor last_tokens() const { return rows_.row_bounds.slice(0, 1) + (stepped_ - 1); }

  Tensor attend(int64_t layer, const Tensor& q, const Tensor& k, const Tensor& v,
                const ops::AttentionPattern& pattern) override {
    const auto of_step = [&](const Tensor& tokens) { return tokens.narrow(0, 0, stepped_); };
    const auto own = [&](const Tensor& tokens) { return tokens.narrow(0, stepped_, count_); };
    const PagedLayers& layers = owner_.layers(pattern.window > 0);
    const Tensor cached = layers.key_values[owner_.target_.config().index_in_kind(layer)];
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

  Tensor recur(int64_t layer, const ops::DeltaInputs& inputs, const ops::DeltaWeights& weights) override {
    const int64_t index = owner_.target_.config().index_in_kind(layer);
    std::vector<Tensor> parts;
    if (step_) parts.push_back(step_->recur(layer, inputs.narrow(0, stepped_), weights));
    parts.push_back(ops::resume_gated_delta(backend_, inputs.narrow(stepped_, count_), weights, *resumed_,
                                            owner_.delta_.states[index], owner_.delta_.recent[index]));
    return padded(parts, inputs.z.size(0));
  }

 private:
  /// The chunks with what they see of the tokens before them.
  struct Context {
    ops::Places places;
    ops::Packing rows;
  };

  const Context& context_within(int64_t window) {
    const auto [entry, is_new] = contexts_.try_emplace(window);
    if (!is_new) return entry->second;
    const int32_t earlier = window > 0 ? static_cast<int32_t>(window - 1) : INT32_MAX;
    std::vector<int64_t> lengths;
    for (const Chunk& chunk : chunks_) lengths.push_back(std::min(chunk.start, earlier) + std::ssize(chunk.tokens));
    return entry->second = {places_of(chunks_, earlier, owner_.layers(window > 0).page_table),
                            ops::packing_of(lengths, backend_.device())};
  }

  const CachedTarget& owner_;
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

CachedTarget::CachedTarget(const Target& target, const CacheSize& size, std::vector<int64_t> taps)
    : target_(target),
      backend_(*target.backend()),
      request_{.taps = std::move(taps), .final_hidden = true},
      full_(new_layers(backend_, target.config().kv_group(/*sliding=*/false), size.pages,
                       pages_in_turn(backend_, size, size.pages_per_sequence))),
      sliding_(new_layers(backend_, target.config().kv_group(/*sliding=*/true), size.window_pages,
                          pages_in_turn(backend_, size, ceil_div(size.window_pages, size.sequences)))),
      delta_(backend_, target.config().delta_shape(), target.config().layers_with<DeltaNetSpec>(), size.sequences,
             size.tree_nodes) {}

Prefilled CachedTarget::prefill(std::span<const Chunk> chunks, const std::optional<ops::Step>& step) {
  const at::Device device = backend_.device();
  std::vector<int32_t> own_tokens;
  for (const Chunk& chunk : chunks) {
    own_tokens.insert(own_tokens.end(), chunk.tokens.begin(), chunk.tokens.end());
  }
  PrefillMixer mixer(*this, chunks, step);
  Tensor tokens = upload(own_tokens, device);
  ops::Places places = mixer.places();
  Tensor last = mixer.last_tokens();
  if (step) {
    tokens = at::cat({step->tree.tokens.flatten(), tokens});
    places.sequences = at::cat({step->places.sequences, places.sequences});
    places.lengths = at::cat({step->places.lengths, places.lengths});
    last = at::cat({at::arange(step->tree.sequences(), last.options()), last});
  }

  const TargetOutput output = forward(tokens, places.lengths, mixer, request_);
  const Tensor hidden =
      output.final_hidden.index_select(0, padded({last}, device.is_cuda() ? padded_size(last.size(0)) : 0));
  return {.taps = output.taps,
          .tokens = places,
          .logits = target_.logits(hidden).narrow(0, 0, last.size(0)),
          .last = {places.sequences.index_select(0, last), places.lengths.index_select(0, last), page_table()}};
}

TargetOutput CachedTarget::extend(const Chunk& chunk, const OutputRequest& request) {
  PrefillMixer mixer(*this, {&chunk, 1}, {});
  const Tensor tokens = upload(std::vector(chunk.tokens.begin(), chunk.tokens.end()), backend_.device());
  return forward(tokens, mixer.places().lengths, mixer, request);
}

TargetOutput CachedTarget::forward(const Tensor& tokens, const Tensor& positions, PrefillMixer& mixer,
                                   const OutputRequest& request) const {
  const int64_t used = tokens.size(0);
  const int64_t size = std::min(padded_pass(used, backend_.device()), round_up(used, kPassGranularity));
  const TargetOutput output = target_.forward(padded({tokens}, size), padded({positions}, size), mixer, request);
  return {output.taps.narrow(0, 0, used), request.final_hidden ? output.final_hidden.narrow(0, 0, used) : Tensor()};
}

Stepped CachedTarget::step(const ops::Step& step) {
  StepMixer mixer(*this, step);
  const TargetOutput output = target_.forward(step.tree.tokens.flatten(), step.positions(), mixer, request_);
  return {.taps = output.taps, .logits = target_.logits(output.final_hidden)};
}

void CachedTarget::copy_states(int32_t from, int32_t to) const {
  delta_.copy(from, to);
  const std::vector<Tensor> shares = sliding_.key_values.chunk(sliding_.page_table.size(0), 2);
  shares.at(to).copy_(shares.at(from));
}

void CachedTarget::keep(const ops::Step& step, const Tensor& paths) {
  for (const PagedLayers* layers : {&full_, &sliding_}) {
    if (layers->key_values.size(0) > 0)
      ops::keep_path(backend_, layers->key_values, layers->locate(step.places), paths);
  }
  if (delta_.states.size(0) > 0) ops::fold_path(backend_, delta_, step, paths);
}

}  // namespace blockdraft
