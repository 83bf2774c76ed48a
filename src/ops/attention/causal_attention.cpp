#include "ops/attention/causal_attention.h"

#include <algorithm>

#include <ATen/ops/_flash_attention_forward.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/scaled_dot_product_attention.h>

#include "base/error.h"
#include "kernels/attention/causal_attention.h"
#include "ops/attention/heads.h"
#include "ops/noise.h"

namespace blockdraft::ops {
namespace {

/// [queries, keys] bool, for queries that are the end of the keys' row.
Tensor causal_mask(int64_t queries, int64_t keys, int64_t window, at::Device device) {
  const Tensor causal = at::ones({queries, keys}, at::TensorOptions(device).dtype(at::kBool)).tril(keys - queries);
  return window > 0 ? causal.triu(keys - queries - window + 1) : causal;
}

Tensor causal_attention_reference(const Tensor& q, const Tensor& k, const Tensor& v, const Packing& packing,
                                  const AttentionPattern& pattern) {
  Tensor out = q.new_empty(q.sizes());
  for (const RowSpan& row : rows_on_host(packing))
    row.of(out).copy_(attend_in_row(row.of(q), row.of(k), row.of(v), pattern));
  return out;
}

Activation attend(const Backend& backend, const Tensor& q, const Tensor& k, const Tensor& v, const Packing& packing,
                  const AttentionPattern& pattern, Scaling scaling, AttentionAlgorithm algorithm) {
  using kernels::Bf16;
  if (algorithm == AttentionAlgorithm::kFlashAttention) {
    return flash_attention(q, k, v, packing.row_bounds, packing.row_bounds, pattern).flatten(1);
  }
  const bool quantises = scaling == Scaling::kBlocks && q.size(2) % kernels::kScaleBlock == 0;
  Activation out = allocate_activation(backend, q.size(0), q.size(1) * q.size(2), quantises ? scaling : Scaling::kNone);
  launch(backend, kernels::CausalAttention{.queries = heads_of<const Bf16>(q),
                                           .context = {heads_of<const Bf16>(k), heads_of<const Bf16>(v)},
                                           .positions = dense(packing.positions),
                                           .sinks = dense(pattern.sinks),
                                           .out = dense(out.values),
                                           .tokens = static_cast<int>(q.size(0)),
                                           .earlier = static_cast<int>(k.size(0) - q.size(0)),
                                           .window = static_cast<int>(pattern.window > 0 ? pattern.window : k.size(0)),
                                           .heads = static_cast<int>(q.size(1)),
                                           .kv_heads = static_cast<int>(k.size(1)),
                                           .head_size = static_cast<int>(q.size(2)),
                                           .options = kernel_options(backend, algorithm),
                                           .quantised = destination_of(out.quantised)});
  return out;
}

/// Tunes on one long row, where attention takes the most time, and as many empty rows as the packing has room for,
/// because each costs flash attention time.
AttentionAlgorithm tuned_algorithm(const Backend& backend, const Tensor& q, const Tensor& k, const Packing& packing) {
  const std::vector<AttentionAlgorithm> algorithms = causal_algorithms(backend, q.size(2));
  if (q.size(0) < kLeastTunedTokens) return algorithms.front();
  const int64_t tokens = trial_size(q.size(0));
  const int64_t rows = trial_size(packing.row_bounds.size(0) - 1);
  const std::string key =
      concat("causal attention ", tokens, " in ", rows, " ", q.size(1), "/", k.size(1), "x", q.size(2));
  return fastest_algorithm(backend, key, algorithms, [&]() -> AttentionTrial {
    std::vector<int64_t> lengths(rows);
    lengths.front() = tokens;
    const auto like = [&](const Tensor& x) { return noise({tokens, x.size(1), x.size(2)}, x.options()); };
    return [&backend, q = like(q), k = like(k), v = like(k), row = packing_of(lengths, q.device())](
               AttentionAlgorithm algorithm) { attend(backend, q, k, v, row, {}, Scaling::kNone, algorithm); };
  });
}

bool kernel_takes(const Tensor& q, const Tensor& k, const Tensor& v) {
  const int64_t size = q.size(2);
  return (size == 64 || size == 128 || size == 256 || size == 512) && has_aligned_tokens(q) && has_aligned_tokens(k) &&
         has_aligned_tokens(v);
}

}  // namespace

Tensor attend_in_row(const Tensor& q, const Tensor& k, const Tensor& v, const AttentionPattern& pattern) {
  const auto attend_with = [&](const Tensor& keys, const Tensor& values, const std::optional<Tensor>& mask) {
    const auto by_head = [](const Tensor& tokens) { return tokens.transpose(0, 1).unsqueeze(0); };
    return at::scaled_dot_product_attention(by_head(q), by_head(keys), by_head(values), mask, 0, /*is_causal=*/!mask,
                                            {},
                                            /*enable_gqa=*/true)[0]
        .transpose(0, 1);
  };
  const bool slides = 0 < pattern.window && pattern.window < k.size(0);
  if (!slides && q.size(0) == k.size(0) && !pattern.sinks.defined()) return attend_with(k, v, {});
  const Tensor visible = causal_mask(q.size(0), k.size(0), pattern.window, q.device());
  if (!pattern.sinks.defined()) return attend_with(k, v, visible);

  // The sink is a last key and value of zeros, whose logit is in the mask.
  const auto with_sink = [](const Tensor& tokens) { return at::constant_pad_nd(tokens, {0, 0, 0, 0, 0, 1}); };
  const Tensor logits = q.new_zeros({1, q.size(1), q.size(0), k.size(0) + 1});
  logits.slice(3, 0, -1).masked_fill_(visible.logical_not(), -INFINITY);
  logits.select(3, -1).copy_(pattern.sinks.unsqueeze(1));
  return attend_with(with_sink(k), with_sink(v), logits);
}

bool flash_attention_takes(at::Device device, int64_t head_size) {
  return device.is_cuda() && head_size % 8 == 0 && head_size <= 256;
}

// The library aligns its mask with the ends of the rows. The host does not know the longest row, so the library is told
// that one may hold every token. Given 1, it would assume that no row is empty.
Tensor flash_attention(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& query_bounds,
                       const Tensor& key_bounds, const AttentionPattern& pattern) {
  const auto longest = [](const Tensor& tokens) { return std::max<int64_t>(tokens.size(0), 2); };
  const auto if_sliding = [&](int64_t keys) { return pattern.window > 0 ? std::optional(keys) : std::nullopt; };
  const auto results = at::_flash_attention_forward(q, k, v, query_bounds, key_bounds, longest(q), longest(k), 0,
                                                    /*is_causal=*/true, /*return_debug_mask=*/false, /*scale=*/{},
                                                    /*window_size_left=*/if_sliding(pattern.window - 1),
                                                    /*window_size_right=*/if_sliding(0));
  const Tensor& out = std::get<0>(results);
  const Tensor& log_sum_exp = std::get<1>(results);  // [heads, tokens]
  return pattern.sinks.defined() ? out.mul_(log_sum_exp.t().sub(pattern.sinks).sigmoid_().unsqueeze(2)) : out;
}

std::optional<Activation> fused_attention_after(const Backend& backend, const Tensor& q, const Tensor& k,
                                                const Tensor& v, const Packing& packing,
                                                const AttentionPattern& pattern, Scaling scaling) {
  if (!kernel_takes(q, k, v) || !backend.fuses("resumed_attention")) return {};
  const AttentionAlgorithm tuned = tuned_algorithm(backend, q, k.narrow(0, 0, q.size(0)), packing);
  return attend(backend, q, k, v, packing, pattern, scaling,
                tuned == AttentionAlgorithm::kFlashAttention ? own_algorithms(q.size(2)).front() : tuned);
}

std::vector<AttentionAlgorithm> causal_algorithms(const Backend& backend, int64_t head_size) {
  std::vector<AttentionAlgorithm> algorithms = own_algorithms(head_size);
  if (flash_attention_takes(backend.device(), head_size)) algorithms.push_back(AttentionAlgorithm::kFlashAttention);
  return algorithms;
}

Tensor causal_attention(const Backend& backend, const Tensor& q, const Tensor& k, const Tensor& v,
                        const Packing& packing, const AttentionPattern& pattern,
                        std::optional<AttentionAlgorithm> algorithm) {
  return causal_attention(backend, q, k, v, packing, pattern, Scaling::kNone, algorithm).values.view(q.sizes());
}

Activation causal_attention(const Backend& backend, const Tensor& q, const Tensor& k, const Tensor& v,
                            const Packing& packing, const AttentionPattern& pattern, Scaling scaling,
                            std::optional<AttentionAlgorithm> algorithm) {
  TORCH_CHECK(q.dim() == 3 && k.sizes() == v.sizes() && q.size(1) % k.size(1) == 0 && q.size(2) == k.size(2));
  TORCH_CHECK(k.size(0) == q.size(0) && packing.positions.size(0) == q.size(0), "Rows must cover every token");
  const bool has_kernel = kernel_takes(q, k, v);
  const bool has_library = flash_attention_takes(q.device(), q.size(2));
  if (!backend.fuses("causal_attention", has_kernel || has_library))
    return causal_attention_reference(q, k, v, packing, pattern).flatten(1);
  if (!has_kernel) algorithm = AttentionAlgorithm::kFlashAttention;
  const AttentionAlgorithm chosen = algorithm ? *algorithm : tuned_algorithm(backend, q, k, packing);
  if (chosen == AttentionAlgorithm::kFlashAttention) backend.note_path("causal_attention", OpPath::kFlashAttention);
  return attend(backend, q, k, v, packing, pattern, scaling, chosen);
}

}  // namespace blockdraft::ops
