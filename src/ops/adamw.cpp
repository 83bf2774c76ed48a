#include "ops/adamw.h"

#include <cmath>

namespace blockdraft::ops {
namespace {

/// The twins make several passes, so they take pieces that stay in the cache.
int64_t piece_size(const Tensor& values) { return values.is_cpu() ? 1 << 16 : 1 << 22; }

}  // namespace

void add_squared_norm(const Backend& backend, const Tensor& values, const Tensor& total) {
  backend.fuses("adamw", false);
  for (const Tensor& piece : values.split(piece_size(values))) total.add_(piece.square().sum());
}

void adamw_step(const Backend& backend, const AdamWSettings& settings, const Tensor& gradient, const Tensor& scale,
                const Tensor& step, const AdamWState& state, const Tensor& weights) {
  backend.fuses("adamw", false);
  const auto factor = scale.item<double>();
  if (factor == 0) return;
  const double mean_correction = 1 - std::pow(settings.beta1, step.item<double>());
  const double deviation_correction = std::sqrt(1 - std::pow(settings.beta2, step.item<double>()));
  const int64_t size = piece_size(gradient);
  for (int64_t start = 0; start < gradient.size(0); start += size) {
    const auto piece = [&](const Tensor& all) { return all.slice(0, start, start + size); };
    const Tensor grad = piece(gradient).mul(factor);
    const Tensor mean = piece(state.mean).lerp_(grad, 1 - settings.beta1);
    const Tensor variance = piece(state.variance).mul_(settings.beta2).addcmul_(grad, grad, 1 - settings.beta2);
    const Tensor master = piece(state.master).mul_(1 - settings.learning_rate * settings.weight_decay);
    master.addcdiv_(mean, variance.sqrt().add_(settings.eps * deviation_correction),
                    -settings.learning_rate * deviation_correction / mean_correction);
    piece(weights).copy_(master);
  }
}

}  // namespace blockdraft::ops
