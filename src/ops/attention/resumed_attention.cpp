#include "ops/attention/resumed_attention.h"

namespace blockdraft::ops {

Tensor resumed_attention(const Backend& backend, const Tensor& queries, const Packing& query_rows,
                         const KeyValues& context, const Packing& context_rows, const AttentionPattern& pattern) {
  return resumed_attention(backend, queries, query_rows, context, context_rows, pattern, Scaling::kNone)
      .values.view(queries.sizes());
}

// Our kernel takes one row at a time, and flash attention several.
Activation resumed_attention(const Backend& backend, const Tensor& queries, const Packing& query_rows,
                             const KeyValues& context, const Packing& context_rows, const AttentionPattern& pattern,
                             Scaling scaling) {
  if (query_rows.row_bounds.size(0) == 2) {
    const auto out =
        fused_attention_after(backend, queries, context.keys, context.values, query_rows, pattern, scaling);
    if (out) return *out;
  }
  if (flash_attention_takes(queries.device(), queries.size(2)) && backend.fuses("resumed_attention")) {
    backend.note_path("resumed_attention", OpPath::kFlashAttention);
    return flash_attention(queries, context.keys, context.values, query_rows.row_bounds, context_rows.row_bounds,
                           pattern)
        .flatten(1);
  }
  const std::vector<RowSpan> wholes = rows_on_host(context_rows);
  Tensor out = queries.new_empty(queries.sizes()).flatten(1);
  for (const RowSpan& row : rows_on_host(query_rows)) {
    const Tensor keys = wholes[row.index].of(context.keys);
    const Tensor values = wholes[row.index].of(context.values);
    const Packing alone = packing_of({row.end - row.begin}, queries.device());
    const auto fused = fused_attention_after(backend, row.of(queries), keys, values, alone, pattern);
    row.of(out).copy_(backend.fuses("resumed_attention", fused.has_value())
                          ? fused->values
                          : attend_in_row(row.of(queries), keys, values, pattern).flatten(1));
  }
  return out;
}

}  // namespace blockdraft::ops
