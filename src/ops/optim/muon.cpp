#include "ops/optim/muon.h"

#include "kernels/optim/muon.h"
#include "ops/vectors.h"

namespace blockdraft::ops {
namespace {

void muon_momentum_reference(double momentum, const Tensor& gradient, double scale, const Tensor& mean) {
  if (scale == 0) {
    gradient.zero_();
    return;
  }
  mean.lerp_(gradient.mul_(scale), 1 - momentum);
  gradient.lerp_(mean, momentum);
}

}  // namespace

void muon_momentum(const Backend& backend, double momentum, const Tensor& gradient, const Tensor& scale,
                   const Tensor& mean) {
  TORCH_CHECK(gradient.dim() == 1 && mean.sizes() == gradient.sizes());
  if (!backend.fuses("muon", in_dense_vectors(gradient, mean))) {
    return muon_momentum_reference(momentum, gradient, scale.item<double>(), mean);
  }
  launch(backend, kernels::MuonMomentum{.gradient = dense(gradient),
                                        .mean = dense(mean),
                                        .scale = dense(scale),
                                        .momentum = static_cast<float>(momentum),
                                        .size = gradient.numel()});
}

void muon_step(const Backend& backend, const MuonStepSettings& settings, const Tensor& direction, const Tensor& scale,
               const Tensor& master, const Tensor& weights) {
  TORCH_CHECK(direction.dim() == 1 && master.sizes() == direction.sizes() && weights.sizes() == direction.sizes());
  const double kept_weight = 1 - settings.learning_rate * settings.weight_decay;
  if (!backend.fuses("muon", in_dense_vectors(direction, master, weights))) {
    if (scale.item<double>() != 0) weights.copy_(master.mul_(kept_weight).sub_(direction, settings.learning_rate));
    return;
  }
  launch(backend, kernels::MuonStep{.direction = dense(direction),
                                    .master = dense(master),
                                    .weights = dense(weights),
                                    .scale = dense(scale),
                                    .rate = static_cast<float>(settings.learning_rate),
                                    .kept_weight = static_cast<float>(kept_weight),
                                    .size = direction.numel()});
}

}  // namespace blockdraft::ops
