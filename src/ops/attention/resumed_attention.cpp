#include "ops/attention/resumed_attention.h"

namespace blockdraft::ops {

// Our kernel takes one row at a time, and flash attention several.
Tensor resumed_attention(const Backend& backend, const Tensor& queries, const Packing& query_rows,
                         const KeyValues& context, const Packing& context_rows, const AttentionPattern& pattern) {
  if (query_rows.row_bounds.size(0) == 2) {
    Tensor out = fused_attention_after(backend, queries, context.keys, context.values, query_rows, pattern);
    if (out.defined()) return out;
  }
  if (flash_attention_takes(queries.device(), queries.size(2)) && backend.fuses("resumed_attention")) {
    backend.note_path("resumed_attention", OpPath::kFlashAttention);
    return flash_attention(queries, context.keys, context.values, query_rows.row_bounds, context_rows.row_bounds,
                           pattern);
  }
  const std::vector<RowSpan> wholes = rows_on_host(context_rows);
  Tensor out = queries.new_empty(queries.sizes());
  for (const RowSpan& row : rows_on_host(query_rows)) {
    const Tensor keys = wholes[row.index].of(context.keys);
    const Tensor values = wholes[row.index].of(context.values);
    const Packing alone = packing_of({row.end - row.begin}, queries.device());
    const Tensor fused = fused_attention_after(backend, row.of(queries), keys, values, alone, pattern);
    row.of(out).copy_(backend.fuses("resumed_attention", fused.defined())
                          ? fused
                          : attend_in_row(row.of(queries), keys, values, pattern));
  }
  return out;
}

}  // namespace blockdraft::ops
