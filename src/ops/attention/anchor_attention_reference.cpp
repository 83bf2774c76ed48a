// A dense mask would take slots x tokens of memory, so the softmax is accumulated in parts, each one batched GEMM:
// first every block's own slots, then the context of each run of neighbouring blocks. Scores are fp32 and in base 2.
#include "ops/attention/anchor_attention_reference.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numbers>
#include <vector>

#include <ATen/ops/arange.h>
#include <ATen/ops/zeros.h>

namespace blockdraft::ops::reference {
namespace {

constexpr float kHidden = -std::numeric_limits<float>::infinity();
constexpr int64_t kSlotsPerRun = 128;  // longer runs compute more hidden scores, and leave the cache

/// Neighbouring blocks of one row, and the tokens that any of them sees.
struct Run {
  int64_t first_block, end_block;
  int64_t first_token, end_token;
};

std::vector<Run> runs_of(const Anchors& anchors, Visibility visibility) {
  const Tensor host_indices = anchors.indices.cpu();
  const Tensor host_row_starts = anchors.row_starts.cpu();
  const auto indices = host_indices.accessor<int32_t, 1>();
  const auto row_starts = host_row_starts.accessor<int32_t, 1>();
  std::vector<Run> runs;
  for (int64_t first = 0, end = 0; first < indices.size(0); first = end) {
    const int64_t limit = std::min(indices.size(0), first + std::max<int64_t>(1, kSlotsPerRun / anchors.block_size));
    while (end < limit && row_starts[end] == row_starts[first]) ++end;
    const int64_t reach = visibility.window > 0 ? indices[first] - visibility.window + 1 : 0;
    const Run run{first, end, std::max<int64_t>(row_starts[first], reach), indices[end - 1]};
    if (run.first_token < run.end_token) runs.push_back(run);
  }
  return runs;
}

/// Lays tensors out for the GEMMs. The queries of one KV head are a matrix's rows, ordered by block, slot and head.
class Layout {
 public:
  explicit Layout(const AttentionInputs& inputs)
      : anchors_(inputs.anchors),
        visibility_(inputs.visibility),
        kv_heads_(inputs.block.keys.size(1)),
        group_(inputs.queries.size(1) / kv_heads_) {}

  /// [tokens, heads, d] to fp32 [kv heads, tokens * heads / kv heads, d].
  Tensor by_head(const Tensor& x) const {
    const Tensor view = split_heads(x);
    return view.new_empty(view.sizes(), at::kFloat).copy_(view).flatten(1, 2);
  }

  /// The inverse of by_head.
  void store(const Tensor& destination, const Tensor& x) const {
    const Tensor view = split_heads(destination);
    view.copy_(x.view(view.sizes()));
  }

  /// [kv heads, rows, d] to [kv heads * blocks, rows of a block, d].
  Tensor by_block(const Tensor& x) const { return x.view({kv_heads_ * anchors_.indices.size(0), -1, x.size(2)}); }

  Tensor rows(const Tensor& x, const Run& run) const {
    return x.slice(1, run.first_block * anchors_.block_size * group_, run.end_block * anchors_.block_size * group_);
  }

  static Tensor tokens(const Tensor& x, const Run& run) { return x.slice(1, run.first_token, run.end_token); }

  Tensor own_scores(const Tensor& queries, const Tensor& keys) const {
    Tensor scores = by_block(queries).bmm(by_block(keys).mT());
    if (visibility_.causal) hide(scores, slots().unsqueeze(1) < slots());
    if (0 < visibility_.window && visibility_.window < anchors_.block_size)
      hide(scores, (slots().unsqueeze(1) - slots()).abs() >= visibility_.window);
    return scores;
  }

  Tensor context_scores(const Tensor& queries, const Tensor& keys, const Run& run) const {
    const Tensor anchors = anchors_.indices.slice(0, run.first_block, run.end_block).view({-1, 1, 1});
    const Tensor distance = anchors - at::arange(run.first_token, run.end_token, anchors.options());
    Tensor hidden = (distance <= 0).expand({-1, anchors_.block_size, -1});
    if (visibility_.window > 0) hidden = hidden.logical_or(distance + slots().unsqueeze(1) >= visibility_.window);
    Tensor scores = rows(queries, run).bmm(tokens(keys, run).mT());
    hide(scores, hidden.flatten(0, 1));
    return scores;
  }

 private:
  Tensor split_heads(const Tensor& x) const { return x.unflatten(1, {kv_heads_, -1}).transpose(0, 1); }

  Tensor slots() const { return at::arange(anchors_.block_size, anchors_.indices.options()); }

  /// `hidden` is [slots, keys]. Adding is several times faster than a broadcast masked_fill.
  void hide(const Tensor& scores, const Tensor& hidden) const {
    const Tensor bias = at::zeros(hidden.sizes(), scores.options()).masked_fill_(hidden, kHidden);
    scores.unflatten(1, {-1, group_}).add_(bias.unsqueeze(1));
  }

  Anchors anchors_;
  Visibility visibility_;
  int64_t kv_heads_;
  int64_t group_;
};

double softmax_scale(const AttentionInputs& inputs) { return 1 / std::sqrt(inputs.queries.size(2)); }

}  // namespace

Attended anchor_attention(const AttentionInputs& inputs) {
  const Layout layout(inputs);
  const Tensor queries = layout.by_head(inputs.queries).mul_(softmax_scale(inputs) * std::numbers::log2e);
  const Tensor keys = layout.by_head(inputs.context.keys);
  const Tensor values = layout.by_head(inputs.context.values);

  const Tensor own = layout.own_scores(queries, layout.by_head(inputs.block.keys));
  const Tensor peak = own.amax(-1, true).view({queries.size(0), -1, 1});
  const Tensor total = own.sub_(layout.by_block(peak)).exp2_().sum(-1, true).view_as(peak);
  const Tensor out = own.bmm(layout.by_block(layout.by_head(inputs.block.values))).view_as(queries);

  for (const Run& run : runs_of(inputs.anchors, inputs.visibility)) {
    const Tensor weights = layout.context_scores(queries, keys, run);
    const Tensor new_peak = weights.amax(-1, true).maximum(layout.rows(peak, run));
    const Tensor decay = (layout.rows(peak, run) - new_peak).exp2_();
    weights.sub_(new_peak).exp2_();
    layout.rows(peak, run).copy_(new_peak);
    layout.rows(total, run).mul_(decay).add_(weights.sum(-1, true));
    layout.rows(out, run).mul_(decay).add_(weights.bmm(Layout::tokens(values, run)));
  }

  Attended attended{inputs.queries.new_empty(inputs.queries.sizes()),
                    peak.new_empty(inputs.queries.sizes().slice(0, 2))};
  layout.store(attended.out, out.div_(total));
  layout.store(attended.log_sum_exp, total.log2_().add_(peak));
  return attended;
}

void anchor_attention_backward(const Tensor& grad_out, const AttentionInputs& inputs, const Attended& attended,
                               const AttentionGradients& gradients) {
  const Layout layout(inputs);
  const Tensor queries = layout.by_head(inputs.queries).mul_(softmax_scale(inputs) * std::numbers::log2e);
  const Tensor grads = layout.by_head(grad_out);
  const Tensor log_sum_exp = layout.by_head(attended.log_sum_exp.unsqueeze(2));
  const Tensor mean_grad = layout.by_head(attended.out).mul_(grads).sum(-1, true);

  struct Part {
    Tensor queries, keys, values;
  };
  const auto gradients_of = [&](const Tensor& scores, const auto& select, const Tensor& keys, const Tensor& values) {
    const Tensor weights = scores.sub_(select(log_sum_exp)).exp2_();
    const Tensor grad_scores = select(grads).bmm(values.mT()).sub_(select(mean_grad)).mul_(weights);
    return Part{grad_scores.bmm(keys), grad_scores.mT().bmm(select(queries)).mul_(std::numbers::ln2),
                weights.mT().bmm(select(grads))};
  };

  const Tensor own_keys = layout.by_head(inputs.block.keys);
  const Part own = gradients_of(
      layout.own_scores(queries, own_keys), [&](const Tensor& x) { return layout.by_block(x); },
      layout.by_block(own_keys), layout.by_block(layout.by_head(inputs.block.values)));
  layout.store(gradients.block.keys, own.keys);
  layout.store(gradients.block.values, own.values);

  const Tensor grad_queries = own.queries.view_as(queries);
  const Tensor keys = layout.by_head(inputs.context.keys);
  const Tensor values = layout.by_head(inputs.context.values);
  for (const Run& run : runs_of(inputs.anchors, inputs.visibility)) {
    const Part part = gradients_of(
        layout.context_scores(queries, keys, run), [&](const Tensor& x) { return layout.rows(x, run); },
        Layout::tokens(keys, run), Layout::tokens(values, run));
    layout.rows(grad_queries, run).add_(part.queries);
    Layout::tokens(gradients.context.keys.transpose(0, 1), run).add_(part.keys);
    Layout::tokens(gradients.context.values.transpose(0, 1), run).add_(part.values);
  }
  layout.store(gradients.queries, grad_queries.mul_(softmax_scale(inputs)));
}

}  // namespace blockdraft::ops::reference
