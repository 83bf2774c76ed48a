#include "generate/cached_drafter.h"

#include <ATen/ops/arange.h>

#include "generate/lazy_graph.h"
#include "ops/decode/cached_attention.h"

namespace blockdraft {

CachedDrafter::CachedDrafter(const Drafter& drafter, const CacheSize& size)
    : drafter_(drafter),
      key_values_(ops::new_kv_cache(drafter.backend(), std::ssize(config().layers), size.pages, config().kv_heads,
                                    config().head_size)),
      blocks_(ops::chain(size.sequences, config().block_size, drafter.backend().device(), config().mask_token)) {}

void CachedDrafter::remember(const Tensor& features, const ops::Places& places) {
  const Tensor offsets = at::arange(features.size(0) / places.sequences.size(0), places.lengths.options());
  const int64_t rows = features.size(0);
  const int64_t size = features.is_cuda() ? padded_size(rows) : rows;
  const Tensor positions = (places.lengths.unsqueeze(1) + offsets).flatten();
  const std::vector<ops::KeyValues> context = drafter_.encode(padded({features}, size), padded({positions}, size));
  for (int64_t layer = 0; layer < std::ssize(context); ++layer) {
    ops::store_key_values(drafter_.backend(), key_values_[layer], places,
                          {context[layer].keys.narrow(0, 0, rows), context[layer].values.narrow(0, 0, rows)});
  }
}

Tensor CachedDrafter::draft(const Tensor& anchors, const ops::Places& places) {
  const ops::Backend& backend = drafter_.backend();
  const ops::Step step{.places = places, .tree = blocks_.first(anchors.size(0))};
  step.tree.tokens.select(1, 0).copy_(anchors);
  const Blocks blocks{.tokens = step.tree.tokens.flatten(),
                      .positions = step.positions(),
                      .anchors = {.block_size = config().block_size}};
  const Tensor hidden = drafter_.draft(blocks, [&](int64_t layer, const ops::AttentionInputs& inputs) {
    ops::store_key_values(backend, key_values_[layer], places, inputs.block);
    return ops::Attended{ops::cached_attention(backend, inputs.queries, key_values_[layer], step, inputs.visibility)};
  });
  return drafter_.logits(hidden, anchors);
}

}  // namespace blockdraft
