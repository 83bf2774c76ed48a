#include "ops/decode/cached_attention.h"

#include <algorithm>
#include <cmath>

#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/einsum.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>

#include "base/arithmetic.h"
#include "kernels/decode/cached_attention.h"
#include "ops/launch.h"

namespace blockdraft::ops {
namespace {

/// Into how many parts each sequence's keys are split: enough to give every multiprocessor two thread blocks.
int key_splits(const Backend& backend, const kernels::KvLayout& layout, const Step& step, int64_t heads) {
  const int64_t row_tiles =
      ceil_div(step.tree.width() * heads / layout.kv_heads, kernels::cached_tile(layout.head_size));
  const int64_t blocks = step.tree.sequences() * layout.kv_heads * row_tiles;
  const int64_t wanted = 2 * std::max(backend.info().multiprocessors, 8) / blocks;
  const int64_t most = std::min<int64_t>(layout.pages_per_sequence, kernels::kMaxKeySplits);
  return static_cast<int>(std::clamp<int64_t>(wanted, 1, most));
}

Tensor fused_attention(const Backend& backend, const Tensor& queries, const Tensor& layer, const Step& step,
                       const Visibility& visibility, const Tensor& sinks) {
  const kernels::KvLayout layout = kv_layout(layer, step.places);
  const int splits = key_splits(backend, layout, step, queries.size(1));
  const int64_t parts = splits > 1 ? queries.size(0) * queries.size(1) * splits : 0;
  const Tensor partial_out = at::empty({parts, layout.head_size}, queries.options().dtype(at::kFloat));
  const Tensor partial_lse = at::empty({parts}, partial_out.options());
  Tensor out = at::empty_like(queries);
  launch(backend, kernels::CachedAttention{.queries = dense(queries),
                                           .layer = dense(layer),
                                           .layout = layout,
                                           .step = step.for_kernel(),
                                           .heads = static_cast<int>(queries.size(1)),
                                           .window = static_cast<int>(visibility.window),
                                           .causal = visibility.causal,
                                           .sinks = dense(sinks),
                                           .splits = splits,
                                           .partial_out = dense(partial_out),
                                           .partial_lse = dense(partial_lse),
                                           .out = dense(out)});
  return out;
}

}  // namespace

Tensor cached_attention_reference(const Tensor& queries, const Tensor& layer, const Step& step,
                                  const Visibility& visibility, const Tensor& sinks) {
  const int64_t width = step.tree.width();
  const Tensor cache_indices = step.places.sequences.cpu();
  const Tensor lengths = step.places.lengths.cpu();
  const Tensor sees_node = visibility.causal ? step.ancestry() : step.ancestry().fill_(true);
  if (visibility.window > 0) {
    const Tensor places = visibility.causal ? step.tree.depths : at::arange(width, queries.device());
    sees_node.logical_and_((places.unsqueeze(-1) - places.unsqueeze(-2)).abs() < visibility.window);
  }
  Tensor out = at::empty_like(queries);
  for (int64_t sequence = 0; sequence < cache_indices.size(0); ++sequence) {
    const auto length = lengths[sequence].item<int64_t>();
    // The pages before the window may have gone to other sequences.
    const int64_t oldest = visibility.window > 0 ? std::max<int64_t>(length - visibility.window + 1, 0) : 0;
    const Tensor distance =
        step.tree.depths[sequence].unsqueeze(1) + length - at::arange(oldest, length, queries.device());
    const Tensor sees_cached = visibility.window > 0 ? distance < visibility.window : distance > 0;
    const Tensor hidden = ~at::cat({sees_cached, sees_node[sequence]}, 1);

    const Tensor pages = step.places.page_table[cache_indices[sequence].item<int64_t>()].narrow(
        0, 0, ceil_div(length + width, kPageTokens));
    const Tensor cached =
        layer.index_select(1, pages).transpose(1, 2).flatten(2, 3).slice(2, oldest, length + width).to(at::kFloat);
    const Tensor grouped = queries.narrow(0, sequence * width, width).unflatten(1, {layer.size(2), -1}).to(at::kFloat);
    const Tensor scores = at::einsum("whgd,htd->hgwt", {grouped, cached[0]}) / std::sqrt(queries.size(2));
    const Tensor weights = scores.masked_fill_(hidden, -INFINITY).softmax(-1);
    if (sinks.defined()) weights.mul_((scores.logsumexp(-1, true) - sinks.view({layer.size(2), -1, 1, 1})).sigmoid());
    out.narrow(0, sequence * width, width).copy_(at::einsum("hgwt,htd->whgd", {weights, cached[1]}).flatten(1, 2));
  }
  return out;
}

Tensor cached_attention(const Backend& backend, const Tensor& queries, const Tensor& layer, const Step& step,
                        const Visibility& visibility, const Tensor& sinks) {
  const int64_t size = queries.size(2);
  TORCH_CHECK(queries.size(0) == step.tree.depths.numel() && size == layer.size(-1), "Queries do not fit the step");
  if (backend.fuses("cached_attention", size == 64 || size == 128 || size == 256 || size == 512)) {
    return fused_attention(backend, queries, layer, step, visibility, sinks);
  }
  if (queries.is_cpu() && size % kCpuLanes == 0)
    return cached_attention_on_cpu(queries, layer, step, visibility, sinks);
  return cached_attention_reference(queries, layer, step, visibility, sinks);
}

}  // namespace blockdraft::ops
