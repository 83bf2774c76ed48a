#include "generate/cached_target.h"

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

/// The places of each chunk's own tokens, or of all its sequence's tokens up to its end.
ops::Places places_of(std::span<const Chunk> chunks, bool from_the_start, const Tensor& page_table) {
  std::vector<int32_t> sequences;
  std::vector<int32_t> positions;
  for (const Chunk& chunk : chunks) {
    for (int32_t at = from_the_start ? 0 : chunk.start; at < chunk.start + std::ssize(chunk.tokens); ++at) {
      sequences.push_back(chunk.sequence);
      positions.push_back(at);
    }
  }
  return {upload(sequences, page_table.device()), upload(positions, page_table.device()), page_table};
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

  Tensor attend(int64_t layer, const Tensor& q, const Tensor& k, const Tensor& v, int64_t window) override {
    const Tensor cached = owner_.key_values_[owner_.target_.config().index_in_kind(layer)];
    ops::store_key_values(owner_.backend_, cached, step_.places, {k, v});
    return ops::cached_attention(owner_.backend_, q, cached, step_,
                                 {.window = window, .causal = true, .slides_in_step = true});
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
        places_(places_of(chunks, /*from_the_start=*/false, owner.page_table_)),
        count_(places_.sequences.size(0)) {
    if (step) step_.emplace(owner, *step);
    std::vector<int64_t> lengths;
    std::vector<int64_t> whole_lengths;
    std::vector<int32_t> sequences;
    for (const Chunk& chunk : chunks) {
      lengths.push_back(std::ssize(chunk.tokens));
      whole_lengths.push_back(chunk.start + lengths.back());
      sequences.push_back(chunk.sequence);
      if (chunk.start == 0) owner.delta_.clear(chunk.sequence);
    }
    const at::Device device = backend_.device();
    rows_ = ops::packing_of(lengths, device);
    if (whole_lengths != lengths) {
      context_ = {places_of(chunks, /*from_the_start=*/true, owner.page_table_),
                  ops::packing_of(whole_lengths, device)};
    }
    if (owner.delta_.states.size(0) > 0) resumed_.emplace(lengths, sequences, owner.delta_.shape.conv_taps, device);
  }

  const ops::Places& places() const { return places_; }
  /// [chunks] int32: where in the pass each one's last token lies.
  Tensor last_tokens() const { return rows_.row_bounds.slice(0, 1) + (stepped_ - 1); }

  Tensor attend(int64_t layer, const Tensor& q, const Tensor& k, const Tensor& v, int64_t window) override {
    const auto of_step = [&](const Tensor& tokens) { return tokens.narrow(0, 0, stepped_); };
    const auto own = [&](const Tensor& tokens) { return tokens.narrow(0, stepped_, count_); };
    const Tensor cached = owner_.key_values_[owner_.target_.config().index_in_kind(layer)];
    std::vector<Tensor> parts;
    if (step_) parts.push_back(step_->attend(layer, of_step(q), of_step(k), of_step(v), window));
    ops::store_key_values(backend_, cached, places_, {own(k), own(v)});
    parts.push_back(context_
                        ? ops::resumed_attention(backend_, own(q), rows_,
                                                 ops::read_key_values(cached, context_->places), context_->rows, window)
                        : ops::causal_attention(backend_, own(q), own(k), own(v), rows_, window));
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
  /// The chunks with all that came before them.
  struct Context {
    ops::Places places;
    ops::Packing rows;
  };

  const CachedTarget& owner_;
  const ops::Backend& backend_;
  std::optional<StepMixer> step_;
  int64_t stepped_;
  ops::Places places_;
  int64_t count_;
  ops::Packing rows_;
  std::optional<Context> context_;
  std::optional<ops::ResumedRows> resumed_;
};

CachedTarget::CachedTarget(const Target& target, const CacheSize& size, std::vector<int64_t> taps)
    : target_(target),
      backend_(*target.backend()),
      request_{.taps = std::move(taps), .final_hidden = true},
      page_table_(at::arange(size.sequences * size.pages_per_sequence, backend_.tensor_options().dtype(at::kInt))
                      .remainder_(size.pages)
                      .view({size.sequences, -1})),
      key_values_(ops::new_kv_cache(backend_, target.config().layers_with<AttentionSpec>(), size.pages,
                                    target.config().kv_heads, target.config().head_size)),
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
          .last = {places.sequences.index_select(0, last), places.lengths.index_select(0, last), page_table_}};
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

void CachedTarget::keep(const ops::Step& step, const Tensor& paths) {
  if (key_values_.size(0) > 0) ops::keep_path(backend_, key_values_, step.places, paths);
  if (delta_.states.size(0) > 0) ops::fold_path(backend_, delta_, step, paths);
}

}  // namespace blockdraft
