// Causal attention for rows that continue earlier text.
#pragma once

#include "ops/attention/anchor_attention.h"
#include "ops/attention/causal_attention.h"

namespace blockdraft::ops {

/// As `causal_attention`, but row i of `queries` is only the end of row i of `context`. No row is empty.
Tensor resumed_attention(const Backend& backend, const Tensor& queries, const Packing& query_rows,
                         const KeyValues& context, const Packing& context_rows, const AttentionPattern& pattern = {});
Activation resumed_attention(const Backend& backend, const Tensor& queries, const Packing& query_rows,
                             const KeyValues& context, const Packing& context_rows, const AttentionPattern& pattern,
                             Scaling scaling);

}  // namespace blockdraft::ops
