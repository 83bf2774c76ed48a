#include "ops/causal_attention.h"

#include <algorithm>
#include <array>

#include <ATen/ops/_cudnn_attention_forward.h>
#include <ATen/ops/_flash_attention_forward.h>
#include <ATen/ops/scaled_dot_product_attention.h>

#include "base/error.h"

namespace blockdraft::ops {
namespace {

constexpr int64_t kMaxHeadSize = 256;
constexpr int64_t kFewestTunedTokens = 1024;

Tensor twin(const Tensor& q, const Tensor& k, const Tensor& v, const Packing& packing) {
  Tensor out = q.new_empty(q.sizes());
  for (const RowSpan& row : rows_on_host(packing)) {
    const auto by_head = [&](const Tensor& tokens) { return row.of(tokens).transpose(0, 1).unsqueeze(0); };
    by_head(out).copy_(at::scaled_dot_product_attention(by_head(q), by_head(k), by_head(v), {}, 0, /*is_causal=*/true,
                                                        {}, /*enable_gqa=*/true));
  }
  return out;
}

// The host does not know the longest row, so both libraries are told that one may hold every token.

Tensor flash(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& bounds) {
  const int64_t longest = std::max<int64_t>(q.size(0), 2);  // given 1, it assumes that no row is empty
  return std::get<0>(at::_flash_attention_forward(q, k, v, bounds, bounds, longest, longest, 0, /*is_causal=*/true,
                                                  /*return_debug_mask=*/false));
}

Tensor cudnn(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& bounds) {
  return std::get<0>(at::_cudnn_attention_forward(q.contiguous(), k.contiguous(), v.contiguous(), {}, bounds, bounds,
                                                  q.size(0), q.size(0), /*compute_log_sumexp=*/false, 0,
                                                  /*is_causal=*/true));
}

struct Library {
  const char* name;
  decltype(&flash) attend;
};
constexpr auto kLibraries = std::to_array<Library>({{"flash attention", flash}, {"cuDNN", cudnn}});

const Library& fastest_library(const Backend& backend, const Tensor& q, const Tensor& k, const Tensor& v,
                               const Tensor& bounds) {
  const std::string key = concat("causal_attention ", q.sizes(), " ", k.size(1), " ", bounds.size(0) - 1);
  return kLibraries[backend.tune(key, kLibraries.size(), [&](int candidate) {
    try {
      return kLibraries[candidate].attend(q, k, v, bounds).defined();
    } catch (const c10::Error&) {
      return false;  // it has no kernel for this shape
    }
  })];
}

}  // namespace

Tensor causal_attention(const Backend& backend, const Tensor& q, const Tensor& k, const Tensor& v,
                        const Packing& packing, bool recurring) {
  TORCH_CHECK(q.dim() == 3 && k.sizes() == v.sizes() && q.size(1) % k.size(1) == 0 && q.size(2) == k.size(2));
  const bool supported = q.is_cuda() && q.size(2) % 8 == 0 && q.size(2) <= kMaxHeadSize;
  if (!backend.fuses("causal_attention", supported)) return twin(q, k, v, packing);
  const bool tunes = recurring && q.size(0) >= kFewestTunedTokens && backend.may_use_hopper();
  const Library& library = tunes ? fastest_library(backend, q, k, v, packing.row_bounds) : kLibraries.front();
  backend.note_path("causal_attention", library.name);
  return library.attend(q, k, v, packing.row_bounds);
}

}  // namespace blockdraft::ops
