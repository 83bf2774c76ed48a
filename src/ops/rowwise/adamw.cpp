#include "ops/rowwise/adamw.h"

#include <cmath>

#include "base/arithmetic.h"
#include "kernels/rowwise/adamw.h"
#include "ops/vectors.h"

namespace blockdraft::ops {
namespace {

/// The reference implementations make several passes, so they work in chunks that stay in the CPU's cache.
int64_t chunk_size(const Tensor& values) { return values.is_cpu() ? 1 << 16 : 1 << 22; }

void adamw_reference(const AdamWSettings& settings, const Tensor& gradient, const Tensor& scale, const Tensor& step,
                     const AdamWState& state, const Tensor& weights) {
  const auto factor = scale.item<double>();
  if (factor == 0) return;
  const double mean_correction = 1 - std::pow(settings.beta1, step.item<double>());
  const double deviation_correction = std::sqrt(1 - std::pow(settings.beta2, step.item<double>()));
  const int64_t size = chunk_size(gradient);
  for (int64_t start = 0; start < gradient.size(0); start += size) {
    const auto chunk = [&](const Tensor& all) { return all.slice(0, start, start + size); };
    const Tensor grad = chunk(gradient).mul(factor);
    const Tensor mean = chunk(state.mean).lerp_(grad, 1 - settings.beta1);
    const Tensor variance = chunk(state.variance).mul_(settings.beta2).addcmul_(grad, grad, 1 - settings.beta2);
    const Tensor master = chunk(state.master).mul_(1 - settings.learning_rate * settings.weight_decay);
    master.addcdiv_(mean, variance.sqrt().add_(settings.eps * deviation_correction),
                    -settings.learning_rate * deviation_correction / mean_correction);
    chunk(weights).copy_(master);
  }
}

}  // namespace

void add_squared_norm(const Backend& backend, const Tensor& values, const Tensor& total) {
  if (!backend.fuses("adamw")) {
    for (const Tensor& chunk : values.split(chunk_size(values))) total.add_(chunk.square().sum());
    return;
  }
  const Tensor shares = values.new_empty({resident_blocks(backend, 8, ceil_div(values.numel(), 1024)), 1});
  launch(backend,
         kernels::SquaredNorm{
             .values = dense(values), .partials = dense(shares), .blocks = shares.size(0), .size = values.numel()});
  Gradient sum{.sum = total, .empty = false};
  add_shares(backend, shares, sum);
}

void adamw_step(const Backend& backend, const AdamWSettings& settings, const Tensor& gradient, const Tensor& scale,
                const Tensor& step, const AdamWState& state, const Tensor& weights) {
  for (const Tensor& buffer : {state.master, state.mean, state.variance, weights}) {
    TORCH_CHECK(buffer.dim() == 1 && buffer.sizes() == gradient.sizes());
  }
  if (!backend.fuses("adamw")) return adamw_reference(settings, gradient, scale, step, state, weights);
  launch(backend, kernels::AdamW{.gradient = dense(gradient),
                                 .master = dense(state.master),
                                 .mean = dense(state.mean),
                                 .variance = dense(state.variance),
                                 .weights = dense(weights),
                                 .scale = dense(scale),
                                 .step = dense(step),
                                 .learning_rate = settings.learning_rate,
                                 .beta1 = settings.beta1,
                                 .beta2 = settings.beta2,
                                 .eps = settings.eps,
                                 .weight_decay = settings.weight_decay,
                                 .size = gradient.numel()});
}

}  // namespace blockdraft::ops
