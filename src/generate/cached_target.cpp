#include "generate/cached_target.h"

#include <bit>
#include <iomanip>

#include <ATen/ops/tensor.h>

#include "base/arithmetic.h"
#include "generate/lazy_graph.h"
#include "generate/shared_prefixes.h"
#include "ops/decode/cached_attention.h"
#include "target/cost.h"

namespace blockdraft {
namespace {

struct Caches {
  const ops::Backend& backend;
  const TargetConfig& config;
  const Tensor& key_values;
  const ops::DeltaCache& delta;
};

/// Prompts end to end. On a GPU one more row pads them to a common size.
struct PackedPrompts {
  Tensor tokens;
  ops::Packing packing;
  Tensor row_sequences;  // -1 for rows that are no prompt
  ops::Places places;    // of each token of the prompts
};

PackedPrompts pack(std::span<const Admission> prompts, at::Device device) {
  std::vector<int32_t> tokens;
  std::vector<int32_t> token_sequences;
  std::vector<int64_t> lengths;
  std::vector<int32_t> row_sequences;
  const auto add_row = [&](std::span<const int32_t> row, int32_t sequence) {
    tokens.insert(tokens.end(), row.begin(), row.end());
    lengths.push_back(std::ssize(row));
    row_sequences.push_back(sequence);
  };
  for (const Admission& prompt : prompts) {
    add_row(prompt.tokens, prompt.sequence);
    token_sequences.resize(tokens.size(), prompt.sequence);
  }
  const auto used = std::ssize(tokens);
  if (device.is_cuda()) {
    add_row(std::vector<int32_t>(padded_pass(used, device) - used), -1);
    while (!std::has_single_bit(row_sequences.size())) add_row({}, -1);
  }
  const auto upload = [&](const std::vector<int32_t>& values) { return at::tensor(values, at::kInt).to(device); };
  const ops::Packing packing = ops::packing_of(lengths, device);
  return {.tokens = upload(tokens),
          .packing = packing,
          .row_sequences = upload(row_sequences),
          .places = {.sequences = upload(token_sequences), .lengths = packing.positions.narrow(0, 0, used)}};
}

/// Mixes as training does, and leaves in the caches what each row carries forward.
class PrefillMixer final : public TokenMixer {
 public:
  PrefillMixer(const Caches& caches, const PackedPrompts& packed, int64_t prompts)
      : caches_(caches), packed_(packed), sequences_(packed.row_sequences.narrow(0, 0, prompts).to(at::kLong)) {}

  Tensor attend(int64_t layer, const Tensor& q, const Tensor& k, const Tensor& v) override {
    const int64_t used = packed_.places.sequences.size(0);
    ops::store_key_values(caches_.backend, caches_.key_values[caches_.config.index_in_kind(layer)], packed_.places,
                          {k.narrow(0, 0, used), v.narrow(0, 0, used)});
    return ops::causal_attention(caches_.backend, q, k, v, packed_.packing);
  }

  Tensor recur(int64_t layer, const ops::DeltaInputs& inputs, const ops::DeltaWeights& weights) override {
    const int64_t index = caches_.config.index_in_kind(layer);
    const Tensor recent = ops::last_tokens(inputs.qkv, packed_.packing, weights.shape.conv_taps - 1);
    caches_.delta.recent[index].index_copy_(0, sequences_, recent.narrow(0, 0, sequences_.size(0)));
    return ops::gated_delta(caches_.backend, inputs, weights, packed_.packing,
                            {.states = caches_.delta.states[index], .sequences = packed_.row_sequences});
  }

 private:
  Caches caches_;
  const PackedPrompts& packed_;
  Tensor sequences_;
};

class StepMixer final : public TokenMixer {
 public:
  StepMixer(const Caches& caches, const ops::Step& step) : caches_(caches), step_(step) {}

  Tensor attend(int64_t layer, const Tensor& q, const Tensor& k, const Tensor& v) override {
    const Tensor cached = caches_.key_values[caches_.config.index_in_kind(layer)];
    ops::store_key_values(caches_.backend, cached, step_.places, {k, v});
    return ops::cached_attention(caches_.backend, q, cached, step_);
  }

  Tensor recur(int64_t layer, const ops::DeltaInputs& inputs, const ops::DeltaWeights& weights) override {
    return ops::cached_delta(caches_.backend, inputs, weights, caches_.delta, caches_.config.index_in_kind(layer),
                             step_);
  }

 private:
  Caches caches_;
  const ops::Step& step_;
};

}  // namespace

CachedTarget::CachedTarget(const Target& target, const CacheSize& size, std::vector<int64_t> taps)
    : target_(target),
      request_{.taps = std::move(taps), .final_hidden = true},
      key_values_(ops::new_kv_cache(*target.backend(), target.config().layers_with<AttentionSpec>(), size.sequences,
                                    target.config().kv_heads, size.capacity, target.config().head_size)),
      delta_(*target.backend(), target.config().delta_shape(), target.config().layers_with<DeltaNetSpec>(),
             size.sequences, size.width) {}

int64_t CachedTarget::bytes_per_sequence(const Target& target, const CacheSize& size) {
  const TargetConfig& config = target.config();
  const ops::Backend& backend = *target.backend();
  const int64_t per_token = 2 * config.layers_with<AttentionSpec>() * config.kv_heads * config.head_size;
  const int64_t elements = per_token * size.capacity + 2 * size.width * config.vocabulary;
  return elements * static_cast<int64_t>(c10::elementSize(backend.dtype())) +
         ops::DeltaCache::bytes_per_sequence(backend, config.delta_shape(), config.layers_with<DeltaNetSpec>(),
                                             size.width);
}

Prefilled CachedTarget::prefill(std::span<const Admission> prompts) {
  const ops::Backend& backend = *target_.backend();
  const PackedPrompts packed = pack(prompts, backend.device());
  PrefillMixer mixer({backend, target_.config(), key_values_, delta_}, packed, std::ssize(prompts));
  std::vector<Tokens> rows;
  for (const Admission& prompt : prompts) rows.push_back(prompt.tokens);
  const TargetOutput output =
      forward_sharing_prefixes(target_, rows, packed.tokens, packed.packing.positions, mixer, request_);
  const Tensor last = packed.packing.row_bounds.slice(0, 1) - 1;
  const Tensor logits = ops::linear(backend, output.final_hidden.index_select(0, last), target_.vocabulary().head);
  return {.taps = output.taps.narrow(0, 0, packed.places.sequences.size(0)),
          .logits = logits.narrow(0, 0, std::ssize(prompts)),
          .positions = packed.packing.positions.index_select(0, last.narrow(0, 0, std::ssize(prompts)))};
}

Stepped CachedTarget::step(const ops::Step& step) {
  const ops::Backend& backend = *target_.backend();
  StepMixer mixer({backend, target_.config(), key_values_, delta_}, step);
  const TargetOutput output = target_.forward(step.tree.tokens.flatten(), step.positions(), mixer, request_);
  return {.taps = output.taps, .logits = ops::linear(backend, output.final_hidden, target_.vocabulary().head)};
}

void CachedTarget::keep(const ops::Step& step, const Tensor& paths) {
  if (key_values_.size(0) > 0) ops::keep_path(*target_.backend(), key_values_, step.places, paths);
  if (delta_.states.size(0) > 0) ops::fold_path(*target_.backend(), delta_, step, paths);
}

int64_t room_for_caches(const Target& target, int64_t tokens) {
  const ops::Backend& backend = *target.backend();
  release_cached_memory(backend.device());
  const TargetCost cost =
      target_cost(target.config(), backend.precision(), target.config().layers, padded_size(tokens));
  return describe(backend.device()).free_bytes * 9 / 10 - 2 * cost.activation_bytes;
}

void require_room(int64_t bytes, int64_t room, int64_t tokens) {
  require(bytes <= room, std::fixed, std::setprecision(1), "Decoding a sequence of ", tokens, " tokens takes ",
          static_cast<double>(bytes) / kGiB, " GiB of caches, and there is room for ",
          static_cast<double>(std::max<int64_t>(room, 0)) / kGiB, ". Lower --max-new-tokens, or shorten the prompt.");
}

}  // namespace blockdraft
