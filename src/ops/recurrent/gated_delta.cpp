#include "ops/recurrent/gated_delta.h"

#include <cmath>

#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/linalg_solve_triangular.h>
#include <ATen/ops/silu.h>
#include <ATen/ops/softplus.h>
#include <ATen/ops/zeros_like.h>

#include "base/arithmetic.h"
#include "kernels/recurrent/gated_delta.h"
#include "ops/launch.h"

namespace blockdraft::ops {
namespace {

constexpr int64_t kChunk = 64;
constexpr double kUnitLengthEps = 1e-6;

Tensor convolve(const Tensor& qkv, const Tensor& weight) {
  const Tensor padded = at::constant_pad_nd(qkv, {0, 0, weight.size(0) - 1, 0});
  Tensor sum = at::zeros_like(qkv);
  for (int64_t tap = 0; tap < weight.size(0); ++tap) sum.addcmul_(padded.narrow(0, tap, qkv.size(0)), weight[tap]);
  return at::silu(sum);
}

/// Advances `state` [heads, key_size, value_size] over one chunk and returns its outputs. q, k and v are
/// [heads, tokens, size]; g and beta are [heads, tokens, 1].
Tensor advance(Tensor& state, const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& g, const Tensor& beta) {
  const Tensor elapsed = g.to(at::kDouble).cumsum(1);  // differences of large sums would lose fp32's precision
  const Tensor decay = (elapsed - elapsed.mT()).tril().exp().tril().to(at::kFloat);  // to token i from token j <= i
  const Tensor from_start = elapsed.exp().to(at::kFloat);
  // Each token's update depends on the earlier ones: (I + overlap) updates = beta (v - what the old state recalls).
  const Tensor overlap = (beta * k.matmul(k.mT()) * decay).tril(-1);
  const Tensor updates =
      at::linalg_solve_triangular(overlap, beta * (v - from_start * k.matmul(state)), /*upper=*/false,
                                  /*left=*/true, /*unitriangular=*/true);
  const Tensor out = from_start * q.matmul(state) + (q.matmul(k.mT()) * decay).matmul(updates);
  state = from_start.slice(1, -1) * state + (k.mT() * decay.slice(1, -1)).matmul(updates);
  return out;
}

/// One row, in fp32, from `state` on. Writes its normed outputs, before their gate, and returns its last state.
Tensor row_reference(const DeltaInputs& inputs, const DeltaWeights& weights, const RowSpan& row, Tensor state,
                     const Tensor& out) {
  const DeltaShape& shape = weights.shape;
  const auto to_fp32 = [&](const Tensor& tokens) { return row.of(tokens).to(at::kFloat); };
  const auto by_head = [](const Tensor& tokens, int64_t size) {
    return tokens.unflatten(1, {-1, size}).transpose(0, 1);
  };
  const auto unit_keys = [&](const Tensor& tokens) {
    const Tensor heads = by_head(tokens, shape.key_size).repeat_interleave(shape.value_heads / shape.key_heads, 0);
    return heads * (heads.square().sum(2, true) + kUnitLengthEps).rsqrt();
  };
  const auto qkv = convolve(to_fp32(inputs.qkv), weights.conv)
                       .split_with_sizes({shape.key_width(), shape.key_width(), shape.value_width()}, 1);
  const auto q = (unit_keys(qkv[0]) / std::sqrt(shape.key_size)).split(kChunk, 1);
  const auto k = unit_keys(qkv[1]).split(kChunk, 1);
  const auto v = by_head(qkv[2], shape.value_size).split(kChunk, 1);
  const auto g = by_head(-weights.decay_rate * at::softplus(to_fp32(inputs.a) + weights.dt_bias), 1).split(kChunk, 1);
  const auto beta = by_head(to_fp32(inputs.b).sigmoid(), 1).split(kChunk, 1);
  const auto outs = by_head(row.of(out), shape.value_size).split(kChunk, 1);

  for (size_t i = 0; i < q.size(); ++i) {
    const Tensor o = advance(state, q[i], k[i], v[i], g[i], beta[i]);
    outs[i].copy_(o * (o.square().mean(2, true) + weights.eps).rsqrt() * weights.gain);
  }
  return state;
}

Tensor gated_delta_reference(const DeltaInputs& inputs, const DeltaWeights& weights, const Packing& packing,
                             const CarriedStates& carried, const Tensor& picked) {
  const DeltaShape& shape = weights.shape;
  const int64_t tokens = inputs.qkv.size(0);
  const Tensor normed = weights.gain.new_zeros({tokens + 1, shape.value_width()});  // index -1 finds zeros
  for (const RowSpan& row : rows_on_host(packing)) {
    const int sequence = carried.states.defined() ? carried.sequences[row.index].item<int>() : -1;
    const Tensor first = carried.resumes && sequence >= 0
                             ? carried.states[sequence]
                             : weights.gain.new_zeros({shape.value_heads, shape.key_size, shape.value_size});
    const Tensor last = row_reference(inputs, weights, row, first, normed);
    if (sequence >= 0) carried.states[sequence].copy_(last);
  }
  const Tensor wanted = picked.defined() ? normed.index({picked}) : normed.narrow(0, 0, tokens);
  return wanted.mul_(at::silu(inputs.z.to(at::kFloat))).to(inputs.z.dtype());
}

bool kernels_support(const DeltaInputs& inputs, const DeltaShape& shape) {
  const auto aligned = [](const Tensor& tokens) { return (tokens.stride(0) | tokens.storage_offset()) % 8 == 0; };
  return shape.key_size == kernels::kDeltaHeadSize && shape.value_size == kernels::kDeltaHeadSize &&
         shape.conv_taps == kernels::kDeltaConvTaps && shape.value_heads <= kernels::kMaxDeltaGroup * shape.key_heads &&
         aligned(inputs.qkv) && aligned(inputs.z);
}

/// The outputs before their norm, [tokens, value_width].
Tensor scan(const Backend& backend, const DeltaInputs& inputs, const DeltaWeights& weights, const Packing& packing,
            const CarriedStates& carried) {
  const DeltaShape& shape = weights.shape;
  const auto tokens = static_cast<int>(inputs.qkv.size(0));
  Tensor out = inputs.qkv.new_empty({tokens, shape.value_width()});
  const int64_t count = ceil_div(tokens, kernels::kDeltaChunk);
  const Tensor keys = out.new_empty({count, shape.key_heads, kernels::kChunkKeysBytes}, at::kByte);
  const Tensor mixing = out.new_empty({count, shape.value_heads, kernels::kChunkMixingBytes}, at::kByte);
  const kernels::DeltaChunks chunks{.qkv = strided(inputs.qkv),
                                    .qkv_stride = static_cast<int>(inputs.qkv.stride(0)),
                                    .conv = dense(weights.conv),
                                    .keys = dense(keys),
                                    .mixing = dense(mixing),
                                    .tokens = tokens,
                                    .key_heads = static_cast<int>(shape.key_heads),
                                    .value_heads = static_cast<int>(shape.value_heads)};
  launch(backend, kernels::DeltaPrepare{.chunks = chunks,
                                        .a = strided(inputs.a),
                                        .a_stride = inputs.a.stride(0),
                                        .b = strided(inputs.b),
                                        .b_stride = inputs.b.stride(0),
                                        .decay_rate = dense(weights.decay_rate),
                                        .dt_bias = dense(weights.dt_bias),
                                        .positions = dense(packing.positions)});
  launch(backend, kernels::DeltaScan{.chunks = chunks,
                                     .row_bounds = dense(packing.row_bounds),
                                     .rows = static_cast<int>(packing.row_bounds.size(0) - 1),
                                     .out = dense(out),
                                     .final_states = dense(carried.states),
                                     .sequences = dense(carried.sequences),
                                     .resumes = carried.resumes,
                                     .hopper = backend.may_use_hopper()});
  return out;
}

/// It overwrites x if the result is bf16 and no rows are picked.
Activation gated_norm(const Backend& backend, const Tensor& x, const Tensor& picked, const Tensor& z,
                      const DeltaWeights& weights, Scaling scaling) {
  const bool in_place = scaling == Scaling::kNone && !picked.defined();
  Activation out = in_place ? Activation(x) : allocate_activation(backend, z.size(0), z.size(1), scaling);
  launch(backend, kernels::GatedNorm{.x = dense(x),
                                     .picked = dense(picked),
                                     .z = strided(z),
                                     .z_stride = z.stride(0),
                                     .gain = dense(weights.gain),
                                     .eps = static_cast<float>(weights.eps),
                                     .tokens = static_cast<int>(z.size(0)),
                                     .heads = static_cast<int>(weights.shape.value_heads),
                                     .out = dense(out.values),
                                     .quantised = destination_of(out.quantised)});
  return out;
}

}  // namespace

Tensor gated_delta(const Backend& backend, const DeltaInputs& inputs, const DeltaWeights& weights,
                   const Packing& packing, const CarriedStates& carried) {
  return gated_delta(backend, inputs, weights, packing, carried, Scaling::kNone).values;
}

Activation gated_delta(const Backend& backend, const DeltaInputs& inputs, const DeltaWeights& weights,
                       const Packing& packing, const CarriedStates& carried, Scaling scaling, const Tensor& picked) {
  const DeltaShape& shape = weights.shape;
  const int64_t tokens = packing.positions.size(0);
  TORCH_CHECK(inputs.qkv.sizes().equals({tokens, shape.channels()}) &&
              inputs.z.sizes().equals({picked.defined() ? picked.size(0) : tokens, shape.value_width()}));
  TORCH_CHECK(inputs.a.sizes().equals({tokens, shape.value_heads}) && inputs.b.sizes() == inputs.a.sizes());
  if (!backend.fuses("gated_delta", kernels_support(inputs, shape))) {
    return gated_delta_reference(inputs, weights, packing, carried, picked);
  }
  return gated_norm(backend, scan(backend, inputs, weights, packing, carried), picked, inputs.z, weights, scaling);
}

}  // namespace blockdraft::ops
