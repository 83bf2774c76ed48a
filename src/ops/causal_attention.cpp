#include "ops/causal_attention.h"

#include <algorithm>

#include <ATen/ops/_cudnn_attention_forward.h>
#include <ATen/ops/_flash_attention_forward.h>
#include <ATen/ops/scaled_dot_product_attention.h>

#include "base/error.h"

namespace blockdraft::ops {
namespace {

Tensor twin(const Tensor& q, const Tensor& k, const Tensor& v, const Packing& packing) {
  Tensor out = q.new_empty(q.sizes());
  for (const RowSpan& row : rows_on_host(packing)) {
    const auto by_head = [&](const Tensor& tokens) { return row.of(tokens).transpose(0, 1).unsqueeze(0); };
    by_head(out).copy_(at::scaled_dot_product_attention(by_head(q), by_head(k), by_head(v), {}, 0, /*is_causal=*/true,
                                                        {}, /*enable_gqa=*/true));
  }
  return out;
}

}  // namespace

Tensor causal_attention(const Backend& backend, const Tensor& q, const Tensor& k, const Tensor& v,
                        const Packing& packing) {
  TORCH_CHECK(q.dim() == 3 && k.sizes() == v.sizes() && q.size(1) % k.size(1) == 0 && q.size(2) == k.size(2));
  const int64_t tokens = q.size(0);
  const bool supported = q.is_cuda() && q.size(2) % 8 == 0 && q.size(2) <= 256;
  if (!backend.fuses("causal_attention", supported)) return twin(q, k, v, packing);

  const Tensor& bounds = packing.row_bounds;
  const int64_t longest = std::max<int64_t>(tokens, 2);  // given 1, flash attention assumes that no row is empty
  backend.note_path("causal_attention", "flash attention");
  return std::get<0>(at::_flash_attention_forward(q, k, v, bounds, bounds, longest, longest, 0, true, false));
}

}  // namespace blockdraft::ops
