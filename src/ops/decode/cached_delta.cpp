#include "ops/decode/cached_delta.h"

#include <cmath>

#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/linalg_solve_triangular.h>
#include <ATen/ops/silu.h>
#include <ATen/ops/softplus.h>
#include <ATen/ops/where.h>
#include <ATen/ops/zeros.h>

#include "ops/launch.h"

namespace blockdraft::ops {
namespace {

bool has_kernel(const DeltaShape& shape) {
  return shape.key_size == kernels::kCachedDeltaSize && shape.value_size == kernels::kCachedDeltaSize;
}

bool can_defer(const DeltaShape& shape) {
  return has_kernel(shape) && shape.conv_taps == kernels::kDeferredTaps &&
         shape.value_heads <= kernels::kMostDeferredGroup * shape.key_heads;
}

kernels::DeltaMemory memory_of(const DeltaCache& cache, int64_t layer) {
  return {.states = dense(cache.states[layer]),
          .recent = dense(cache.recent[layer]),
          .inputs = dense(cache.inputs[layer]),
          .features = dense(cache.features[layer]),
          .log_decays = dense(cache.log_decays[layer]),
          .updates = dense(cache.updates[layer]),
          .max_sequences = static_cast<int>(cache.states.size(1)),
          .key_heads = static_cast<int>(cache.shape.key_heads),
          .value_heads = static_cast<int>(cache.shape.value_heads),
          .taps = static_cast<int>(cache.shape.conv_taps)};
}

Activation fused_delta(const Backend& backend, const DeltaInputs& inputs, const DeltaWeights& weights,
                       const DeltaCache& cache, int64_t layer, const Step& step, Scaling scaling) {
  const DeltaShape& shape = weights.shape;
  const int64_t rows = inputs.qkv.size(0);
  Activation out =
      allocate_activation(backend, rows, shape.value_width(), scaling == Scaling::kBlocks ? scaling : Scaling::kNone);
  kernels::CachedDelta delta{.step = step.for_kernel(),
                             .memory = memory_of(cache, layer),
                             .qkv = strided(inputs.qkv),
                             .z = strided(inputs.z),
                             .a = strided(inputs.a),
                             .b = strided(inputs.b),
                             .qkv_stride = inputs.qkv.stride(0),
                             .z_stride = inputs.z.stride(0),
                             .a_stride = inputs.a.stride(0),
                             .b_stride = inputs.b.stride(0),
                             .conv = dense(weights.conv),
                             .decay_rate = dense(weights.decay_rate),
                             .dt_bias = dense(weights.dt_bias),
                             .gain = dense(weights.gain),
                             .eps = static_cast<float>(weights.eps),
                             .out = dense(out.values),
                             .quantised = destination_of(out.quantised)};
  const bool is_tree = step.tree.width() > 1;
  if (!is_tree && step.deferred.defined() && can_defer(shape)) {
    launch(backend, kernels::DeferredDelta{.delta = delta,
                                           .counts = dense(step.deferred),
                                           .keys = dense(cache.deferred_keys[layer]),
                                           .updates = dense(cache.deferred_updates[layer]),
                                           .log_decays = dense(cache.deferred_log_decays[layer])});
    return out;
  }
  std::vector<Tensor> kept;
  const auto scratch = [&](int64_t per_row) -> float* {
    return dense(kept.emplace_back(at::empty({rows, per_row}, cache.states.options())));
  };
  delta.betas = scratch(shape.value_heads);
  if (is_tree) {
    delta.readings = scratch(2 * shape.value_width());
    delta.overlaps = scratch(2 * shape.key_heads * kPathLength);
  } else {
    delta.memory.features = scratch(shape.channels());
    delta.memory.log_decays = scratch(shape.value_heads);
  }
  launch(backend, delta);
  return out;
}

/// history [S, conv_taps - 1 + W, channels] is the cached rows, then the nodes -> features [S, W, channels].
Tensor features_along_paths(const Tensor& history, const DeltaWeights& weights, const Tree& tree) {
  const DeltaShape& shape = weights.shape;
  const int64_t kept = shape.conv_taps - 1;
  const Tensor depths = tree.depths.unsqueeze(2) + at::arange(-kept, 1, history.device());
  const Tensor rows = kept + at::where(depths < 0, depths, tree.paths.gather(2, depths.clamp_min(0)));
  const Tensor sequences = at::arange(tree.sequences(), history.device()).view({-1, 1, 1});
  const Tensor windows = history.index(c10::List<std::optional<Tensor>>{sequences, rows});
  Tensor features = at::silu((windows * weights.conv).sum(2));
  const Tensor heads = features.narrow(2, 0, 2 * shape.key_width()).unflatten(2, {-1, shape.key_size});
  heads.mul_((heads.square().sum(-1, true) + 1e-6).rsqrt());
  features.narrow(2, 0, shape.key_width()).div_(std::sqrt(shape.key_size));
  return features;
}

/// Part 0 (queries) or 1 (keys) of features [..., channels], for each value head: [..., value_heads, key_size].
Tensor per_value_head(const Tensor& features, const DeltaShape& shape, int part) {
  return features.narrow(-1, part * shape.key_width(), shape.key_width())
      .unflatten(-1, {shape.key_heads, shape.key_size})
      .repeat_interleave(shape.value_heads / shape.key_heads, -2);
}

/// The tree as one chunk. With G the log decay from the state to a node, and D = exp(G_i - G_j) where j is on the path
/// to i, else 0:   (I + beta (K K^T * D), below the diagonal) U = beta (V - e^G K S),   O = e^G Q S + (Q K^T * D) U.
Tensor delta_reference(const DeltaInputs& inputs, const DeltaWeights& weights, const DeltaCache& cache, int64_t layer,
                       const Step& step) {
  const DeltaShape& shape = weights.shape;
  const auto by_node = [&](const Tensor& rows) { return rows.unflatten(0, step.tree.depths.sizes()); };
  const Tensor cache_indices = step.places.sequences.to(at::kLong);
  const Tensor history = at::cat({cache.recent[layer].index_select(0, cache_indices), by_node(inputs.qkv)}, 1);
  const Tensor features = features_along_paths(history, weights, step.tree);

  // From here on [S, value heads, W, ...].
  const Tensor q = per_value_head(features, shape, 0).transpose(1, 2);
  const Tensor k = per_value_head(features, shape, 1).transpose(1, 2);
  const Tensor v = features.slice(2, 2 * shape.key_width()).unflatten(2, {shape.value_heads, -1}).transpose(1, 2);
  const Tensor beta = by_node(inputs.b).to(at::kFloat).sigmoid().mT().unsqueeze(3);
  const Tensor g = -weights.decay_rate * at::softplus(by_node(inputs.a) + weights.dt_bias);
  const Tensor ancestry = step.ancestry();
  const Tensor log_decay = ancestry.to(at::kFloat).matmul(g).mT().unsqueeze(3);
  const Tensor decays = (log_decay - log_decay.mT()).masked_fill(~ancestry.unsqueeze(1), -INFINITY).exp();
  const Tensor state = cache.states[layer].index_select(0, cache_indices);
  const Tensor updates =
      at::linalg_solve_triangular(beta * k.matmul(k.mT()) * decays, beta * (v - log_decay.exp() * k.matmul(state)),
                                  /*upper=*/false, /*left=*/true, /*unitriangular=*/true);
  const Tensor read = log_decay.exp() * q.matmul(state) + (q.matmul(k.mT()) * decays).matmul(updates);

  if (step.tree.width() == 1) {
    cache.states[layer].index_copy_(0, cache_indices, state.mul_(log_decay.exp()).addcmul_(k.mT(), updates));
    cache.recent[layer].index_copy_(0, cache_indices, history.slice(1, 1));
  } else {
    const auto notes = [&](const Tensor& all) { return by_node(all[layer].narrow(0, 0, inputs.qkv.size(0))); };
    notes(cache.inputs).copy_(by_node(inputs.qkv));
    notes(cache.features).copy_(features);
    notes(cache.log_decays).copy_(log_decay.squeeze(3).mT());
    notes(cache.updates).copy_(updates.transpose(1, 2));
  }
  const Tensor normed = read * (read.square().mean(-1, true) + weights.eps).rsqrt() * weights.gain;
  return (normed.transpose(1, 2).reshape(inputs.z.sizes()) * at::silu(inputs.z.to(at::kFloat))).to(inputs.z.dtype());
}

/// With e the last of the steps: S = e^G_e S + the sum over them of e^(G_e - G_j) k_j u_j^T. `keys` and `updates` are
/// [layers, value_heads, steps, size], and `log_decays` [layers, value_heads, steps].
void apply_updates(const Tensor& states, const Tensor& keys, const Tensor& updates, const Tensor& log_decays) {
  const Tensor last = log_decays.slice(2, -1).unsqueeze(3);
  states.mul_(last.exp()).add_(keys.mT().matmul(updates * (last - log_decays.unsqueeze(3)).exp()));
}

void fold_reference(const DeltaCache& cache, const Step& step, const Tensor& paths) {
  for (int64_t sequence = 0; sequence < paths.size(0); ++sequence) {
    const auto cache_index = step.places.sequences[sequence].item<int64_t>();
    const Tensor rows = paths[sequence].masked_select(paths[sequence] >= 0) + sequence * step.tree.width();
    const Tensor keys = per_value_head(cache.features.index_select(1, rows), cache.shape, 1);
    apply_updates(cache.states.select(1, cache_index), keys.transpose(1, 2),
                  cache.updates.index_select(1, rows).transpose(1, 2), cache.log_decays.index_select(1, rows).mT());
    const Tensor recent = cache.recent.select(1, cache_index);
    recent.copy_(at::cat({recent, cache.inputs.index_select(1, rows)}, 1).slice(1, rows.size(0)));
  }
}

}  // namespace

DeltaCache::DeltaCache(const Backend& backend, const DeltaShape& shape, int64_t layers, int64_t max_sequences,
                       int64_t tree_nodes)
    : shape(shape) {
  const at::TensorOptions fp32 = backend.tensor_options().dtype(at::kFloat);
  states = at::zeros({layers, max_sequences, shape.value_heads, shape.key_size, shape.value_size}, fp32);
  recent = at::zeros({layers, max_sequences, std::max<int64_t>(shape.conv_taps - 1, 0), shape.channels()},
                     backend.tensor_options());
  if (can_defer(shape)) {
    deferred_keys = at::zeros({layers, max_sequences, shape.key_heads, kStepsPerWrite, shape.key_size}, fp32);
    deferred_updates = at::zeros({layers, max_sequences, shape.value_heads, kStepsPerWrite, shape.value_size}, fp32);
    deferred_log_decays = at::zeros({layers, max_sequences, shape.value_heads, kStepsPerWrite}, fp32);
  }
  inputs = at::empty({layers, tree_nodes, shape.channels()}, backend.tensor_options());
  features = at::empty({layers, tree_nodes, shape.channels()}, fp32);
  log_decays = at::empty({layers, tree_nodes, shape.value_heads}, fp32);
  updates = at::empty({layers, tree_nodes, shape.value_heads, shape.value_size}, fp32);
}

int64_t DeltaCache::bytes_per_sequence(Precision precision, const DeltaShape& shape, int64_t layers) {
  const int64_t update = shape.key_width() + shape.value_width() + shape.value_heads;
  const int64_t floats = shape.key_size * shape.value_width() + (can_defer(shape) ? kStepsPerWrite * update : 0);
  return layers * ((shape.conv_taps - 1) * shape.channels() * element_bytes(precision) + floats * 4);
}

int64_t DeltaCache::bytes_per_tree_node(Precision precision, const DeltaShape& shape, int64_t layers) {
  const int64_t floats = shape.channels() + shape.value_heads + shape.value_width();
  return layers * (shape.channels() * element_bytes(precision) + floats * 4);
}

void DeltaCache::clear(int64_t sequence) const {
  for (const Tensor& all : {states, recent}) all.select(1, sequence).zero_();
}

void DeltaCache::copy(int64_t from, int64_t to) const {
  for (const Tensor& all : {states, recent}) all.select(1, to).copy_(all.select(1, from));
}

void DeltaCache::settle(int64_t sequence, int64_t count) const {
  if (!can_defer(shape) || count == 0) return;
  const auto saved = [&](const Tensor& all) { return all.select(1, sequence).narrow(2, 0, count); };
  const Tensor keys = saved(deferred_keys).repeat_interleave(shape.value_heads / shape.key_heads, 1);
  apply_updates(states.select(1, sequence), keys, saved(deferred_updates), saved(deferred_log_decays));
}

Tensor cached_delta(const Backend& backend, const DeltaInputs& inputs, const DeltaWeights& weights,
                    const DeltaCache& cache, int64_t layer, const Step& step) {
  return cached_delta(backend, inputs, weights, cache, layer, step, Scaling::kNone).values;
}

Activation cached_delta(const Backend& backend, const DeltaInputs& inputs, const DeltaWeights& weights,
                        const DeltaCache& cache, int64_t layer, const Step& step, Scaling scaling) {
  TORCH_CHECK(step.tree.width() == 1 || inputs.qkv.size(0) <= cache.inputs.size(1), "The tree outgrows the cache");
  const bool aligned = inputs.qkv.stride(0) % 4 == 0 && inputs.z.stride(0) % 4 == 0 &&
                       inputs.qkv.storage_offset() % 4 == 0 && inputs.z.storage_offset() % 4 == 0;
  if (backend.fuses("cached_delta", has_kernel(weights.shape) && aligned)) {
    return fused_delta(backend, inputs, weights, cache, layer, step, scaling);
  }
  return delta_reference(inputs, weights, cache, layer, step);
}

void fold_path(const Backend& backend, const DeltaCache& cache, const Step& step, const Tensor& paths) {
  if (!backend.fuses("fold_path", has_kernel(cache.shape))) return fold_reference(cache, step, paths);
  launch(backend, kernels::FoldPath{.memory = memory_of(cache, 0),
                                    .layers = static_cast<int>(cache.states.size(0)),
                                    .sequences = dense(step.places.sequences),
                                    .paths = dense(paths),
                                    .batch_size = static_cast<int>(step.tree.sequences()),
                                    .width = static_cast<int>(step.tree.width()),
                                    .row_capacity = cache.inputs.size(1)});
}

}  // namespace blockdraft::ops
