#include "ops/attention/resumed_attention.h"

#include <ATen/ops/scaled_dot_product_attention.h>

#include "ops/attention/causal_attention.h"

namespace blockdraft::ops {
namespace {

constexpr int64_t kMaxHeadSize = 256;

Tensor resumed_attention_reference(const Tensor& queries, const Packing& query_rows, const KeyValues& context,
                                   const Packing& context_rows, int64_t window) {
  const auto by_head = [](const Tensor& tokens) { return tokens.transpose(0, 1).unsqueeze(0); };
  const std::vector<RowSpan> wholes = rows_on_host(context_rows);
  Tensor out = queries.new_empty(queries.sizes());
  for (const RowSpan& row : rows_on_host(query_rows)) {
    const RowSpan& whole = wholes[row.index];
    const Tensor visible = causal_mask(row.end - row.begin, whole.end - whole.begin, window, queries.device());
    by_head(row.of(out))
        .copy_(at::scaled_dot_product_attention(by_head(row.of(queries)), by_head(whole.of(context.keys)),
                                                by_head(whole.of(context.values)), visible, 0, /*is_causal=*/false, {},
                                                /*enable_gqa=*/true));
  }
  return out;
}

}  // namespace

Tensor resumed_attention(const Backend& backend, const Tensor& queries, const Packing& query_rows,
                         const KeyValues& context, const Packing& context_rows, int64_t window) {
  if (query_rows.row_bounds.size(0) == 2) {
    if (Tensor out = fused_attention_after(backend, queries, context.keys, context.values, query_rows, window);
        out.defined())
      return out;
  }
  const int64_t size = queries.size(2);
  if (!backend.fuses("resumed_attention", queries.is_cuda() && size % 8 == 0 && size <= kMaxHeadSize)) {
    return resumed_attention_reference(queries, query_rows, context, context_rows, window);
  }
  backend.note_path("resumed_attention", OpPath::kFlashAttention);
  return flash_attention(queries, context.keys, context.values, query_rows.row_bounds, context_rows.row_bounds, window);
}

}  // namespace blockdraft::ops
