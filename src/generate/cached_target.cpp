#include "generate/cached_target.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>

#include "base/arithmetic.h"
#include "base/transfer.h"
#include "generate/lazy_graph.h"

namespace blockdraft {
namespace {

constexpr int64_t kPassGranularity = 256;  // a long pass is padded to a multiple of this many tokens

/// What the layers read of a step, on a stage's device.
ops::Step for_stage(const StageCaches& caches, const ops::Step& step, const DeviceChain::Bring& bring) {
  return {.places = {bring(step.places.sequences), bring(step.places.lengths), caches.full.page_table},
          .tree = {.depths = bring(step.tree.depths), .paths = bring(step.tree.paths)},
          .deferred = bring(step.deferred)};
}

}  // namespace

CachedTarget::CachedTarget(const Target& target, const CacheSize& size, std::vector<int64_t> taps)
    : target_(target), device_(target.backend()->device()), request_{.taps = std::move(taps), .final_hidden = true} {
  stages_.reserve(target.stages().size());
  for (const Stage& stage : target.stages()) stages_.emplace_back(target.config(), stage, size);
}

Prefilled CachedTarget::prefill(std::span<const Chunk> chunks, const std::optional<ops::Step>& step) {
  std::vector<int32_t> own_tokens;
  for (const Chunk& chunk : chunks) {
    own_tokens.insert(own_tokens.end(), chunk.tokens.begin(), chunk.tokens.end());
  }
  PrefillMixer mixer(stages_.front(), chunks, step);
  Tensor tokens = upload(own_tokens, device_);
  ops::Places places = mixer.places();
  Tensor last = mixer.last_tokens();
  if (step) {
    tokens = at::cat({step->tree.tokens.flatten(), tokens});
    places.sequences = at::cat({step->places.sequences, places.sequences});
    places.lengths = at::cat({step->places.lengths, places.lengths});
    last = at::cat({at::arange(step->tree.sequences(), last.options()), last});
  }

  const TargetOutput output = forward(tokens, places.lengths, mixer, {chunks, step}, request_);
  const Tensor hidden =
      output.final_hidden.index_select(0, padded({last}, device_.is_cuda() ? padded_size(last.size(0)) : 0));
  return {.taps = output.taps,
          .tokens = places,
          .logits = target_.logits(hidden).narrow(0, 0, last.size(0)),
          .last = {places.sequences.index_select(0, last), places.lengths.index_select(0, last), page_table()}};
}

TargetOutput CachedTarget::extend(const Chunk& chunk, const OutputRequest& request) {
  PrefillMixer mixer(stages_.front(), {&chunk, 1}, {});
  const Tensor tokens = upload(std::vector(chunk.tokens.begin(), chunk.tokens.end()), device_);
  return forward(tokens, mixer.places().lengths, mixer, {{&chunk, 1}}, request);
}

TargetOutput CachedTarget::forward(const Tensor& tokens, const Tensor& positions, PrefillMixer& first_mixer,
                                   const Prefill& prefill, const OutputRequest& request) const {
  std::optional<PrefillMixer> mixer;
  const auto mixer_for = [&](int64_t stage, const DeviceChain::Bring& bring) -> TokenMixer& {
    if (stage == 0) return first_mixer;
    const StageCaches& caches = stages_[stage];
    return mixer.emplace(caches, prefill.chunks,
                         prefill.step ? std::optional(for_stage(caches, *prefill.step, bring)) : std::nullopt);
  };
  const int64_t used = tokens.size(0);
  const int64_t size = std::min(padded_pass(used, device_), round_up(used, kPassGranularity));
  const TargetOutput output = target_.forward(padded({tokens}, size), padded({positions}, size), mixer_for, request);
  return {output.taps.narrow(0, 0, used), request.final_hidden ? output.final_hidden.narrow(0, 0, used) : Tensor()};
}

Stepped CachedTarget::step(const ops::Step& step, const Graph::Switch& on_switch) {
  std::optional<StepMixer> mixer;
  const auto mixer_for = [&](int64_t stage, const DeviceChain::Bring& bring) -> TokenMixer& {
    return mixer.emplace(stages_[stage], for_stage(stages_[stage], step, bring));
  };
  const TargetOutput output =
      target_.forward(step.tree.tokens.flatten(), step.positions(), mixer_for, request_, on_switch);
  return {.taps = output.taps, .logits = target_.logits(output.final_hidden)};
}

void CachedTarget::copy_states(int32_t from, int32_t to) const {
  for (const StageCaches& caches : stages_) {
    caches.delta.copy(from, to);
    const std::vector<Tensor> shares = caches.sliding.key_values.chunk(caches.sliding.page_table.size(0), 2);
    shares.at(to).copy_(shares.at(from));
  }
}

void CachedTarget::keep(const ops::Step& step, const Tensor& paths, const Graph::Switch& on_switch) {
  stages_.front().keep(step, paths);
  if (stages_.size() == 1) return;
  DeviceChain chain(device_, target_.links(), on_switch);
  for (const StageCaches& caches : std::span(stages_).subspan(1)) {
    ops::Step own_step;
    Tensor own_paths;
    chain.move_to(caches.backend.device(), nullptr, [&](const DeviceChain::Bring& bring) {
      own_step = for_stage(caches, step, bring);
      own_paths = bring(paths);
    });
    caches.keep(own_step, own_paths);
  }
  chain.move_to(device_, nullptr, [](const DeviceChain::Bring& /*bring*/) {});
}

}  // namespace blockdraft
