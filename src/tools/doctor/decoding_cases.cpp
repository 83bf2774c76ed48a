#include <ATen/Functions.h>

#include "ops/decode/cached_attention.h"
#include "ops/decode/draft_tree.h"
#include "ops/decode/kv_cache.h"
#include "ops/decode/sampling.h"
#include "tools/doctor/op_cases.h"

namespace blockdraft::doctor {
namespace {

using ops::Backend;

constexpr int64_t kSequences = OpInputs::kSequences;
constexpr int64_t kTreeWidth = 13;

Outputs cached_attention(const Backend& backend, OpInputs& draw) {
  Outputs outputs;
  for (const int64_t size : {64, 128, 256, 512}) {
    const Tensor layer = draw.normal({2, OpInputs::kPages, 1, ops::kPageTokens, size});
    for (const int64_t width : {int64_t{1}, kTreeWidth}) {
      const ops::Step step = draw.step(width);
      outputs.push_back(ops::cached_attention(backend, draw.normal({kSequences * width, 4, size}), layer, step));
    }
  }
  return outputs;
}

/// These ops only move values, so the bits are compared.
Outputs kv_cache(const Backend& backend, OpInputs& draw) {
  const ops::Step step = draw.step(kTreeWidth);
  const Tensor cache = draw.normal({1, 2, OpInputs::kPages, 2, ops::kPageTokens, 64});
  ops::store_key_values(backend, cache[0], step.places,
                        {draw.normal({kSequences * kTreeWidth, 2, 64}), draw.normal({kSequences * kTreeWidth, 2, 64})});
  ops::keep_path(backend, cache, step.places, step.tree.paths.select(1, -1).contiguous());
  const ops::KeyValues read = ops::read_key_values(backend, cache[0], step.places);
  const auto bits = [](const Tensor& values) { return values.to(at::kFloat).view(at::kInt); };
  return {bits(cache), bits(read.keys), bits(read.values)};
}

Outputs sample(const Backend& backend, OpInputs& draw) {
  const Tensor logits = draw.normal({2, 2048}, 3);
  const Tensor keys = draw.ints({11, -5}).to(at::kLong);
  Outputs outputs;
  for (const ops::Sampling& sampling : {ops::Sampling{}, {.temperature = 1}, {0.7, 20, 0.9}}) {
    outputs.push_back(ops::sample(backend, logits, sampling, keys, draw.ints({7, 100})));
  }
  return outputs;
}

Outputs likeliest(const Backend& backend, OpInputs& draw) {
  const ops::Candidates found = ops::likeliest(backend, draw.normal({2, 2048}, 3), 63);
  return {found.tokens, found.log_probs};
}

/// The log probabilities are sixteenths, so that their sums are exact and ties break alike.
Outputs draft_tree(const Backend& backend, OpInputs& draw) {
  const std::array<int64_t, 2> sizes{kSequences * 5, 8};
  const ops::Candidates candidates{draw.indices(sizes, 9).add(1).cumsum(1, at::kInt),
                                   draw.indices(sizes, 20).add(1).cumsum(1, at::kFloat).div(-16)};
  const ops::Tree tree = ops::grow_tree(backend, draw.ints({3, 1}), candidates, 40);
  const Tensor likeliest_tokens = candidates.tokens.select(1, 0).view({kSequences, -1});
  const Tensor choices = likeliest_tokens.gather(1, tree.depths.clamp_max(4).to(at::kLong));
  const ops::Walk walk = ops::walk_tree(backend, tree, choices.flatten());
  return {tree.tokens, tree.depths, tree.paths, walk.paths, walk.counts, walk.emitted, walk.last};
}

}  // namespace

std::vector<OpCase> decoding_cases() {
  return {{"cached_attention", cached_attention},
          {"kv_cache", kv_cache},
          {"sample", sample},
          {"likeliest", likeliest},
          {"draft_tree", draft_tree}};
}

}  // namespace blockdraft::doctor
