#include "train/optim/muon.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/div.h>
#include <ATen/ops/empty.h>

#include "drafter/weights.h"
#include "ops/gemm/gemm.h"

namespace blockdraft {
namespace {

using at::Tensor;

constexpr double kMomentum = 0.95;
constexpr int kIterations = 5;
constexpr std::array kQuintic{3.4445, -4.775, 2.0315};  // of each singular value, in its odd powers
constexpr double kLeastNorm = 1e-7;
constexpr double kAdamWStepSize = 0.2;  // its root mean square

/// Newton-Schulz iterations, which bring the singular values near 1.
Tensor orthogonalised(const ops::Backend& backend, const Tensor& matrix) {
  if (matrix.size(0) > matrix.size(1)) return orthogonalised(backend, matrix.t()).t();
  // Not tuned, as a step first runs when other workers are using the card.
  const auto multiply = [&](const Tensor& left, const Tensor& right, const Tensor& out, bool accumulate) {
    ops::gemm(backend, {.left = {left}, .right = {right.t()}, .out = out, .accumulate = accumulate, .tuned = false});
    return out;
  };
  Tensor x = at::empty(matrix.sizes(), backend.tensor_options());
  at::div_out(x, matrix, matrix.norm().clamp_min(kLeastNorm));
  const Tensor gram = x.new_empty({x.size(0), x.size(0)});
  for (int iteration = 0; iteration < kIterations; ++iteration) {
    multiply(x, x.t(), gram, /*accumulate=*/false);
    const Tensor higher_powers = multiply(gram * kQuintic[2], gram, gram * kQuintic[1], /*accumulate=*/true);
    x = multiply(higher_powers, x, x * kQuintic[0], /*accumulate=*/true);
  }
  return x;
}

}  // namespace

Update Update::of(const Tensor& parameter) const {
  const int64_t start = parameter.storage_offset() - gradient.storage_offset();
  const auto part = [&](const Tensor& all) {
    return all.slice(0, std::max<int64_t>(start, 0), std::max<int64_t>(start + parameter.numel(), 0));
  };
  return {rule,         part(gradient), scale, step, {part(state.master), part(state.mean), part(state.variance)},
          part(weights)};
}

void begin_muon(const ops::Backend& backend, const Update& shard, const Tensor& parameter) {
  const Update own = shard.of(parameter);
  if (own.gradient.numel() == 0) return;
  if (parameter.dim() == 1) return own.by_adamw(backend);
  const Tensor skipped = own.scale.eq(0);
  own.gradient.mul_(own.scale).masked_fill_(skipped, 0);
  own.state.mean.lerp_(own.gradient, skipped.logical_not() * (1 - kMomentum));
  own.gradient.lerp_(own.state.mean, kMomentum);  // Nesterov's look ahead
}

void finish_muon(const ops::Backend& backend, const Update& shard, const Tensor& parameter) {
  const Update own = shard.of(parameter);
  if (own.gradient.numel() == 0 || parameter.dim() == 1) return;
  const Tensor direction =
      orthogonalised(backend, parameter)
          .flatten()
          .narrow(0, own.gradient.storage_offset() - parameter.storage_offset(), own.gradient.size(0));
  const Tensor rate = own.scale.ne(0) * own.rule.learning_rate;
  const double size = kAdamWStepSize * std::sqrt(std::max(parameter.size(0), parameter.size(1)));
  own.state.master.mul_(1 - rate * own.rule.weight_decay).addcmul_(direction, rate, -size);
  own.weights.copy_(own.state.master);
}

int64_t muon_scratch_bytes(const DrafterConfig& config, int64_t element_bytes) {
  const int64_t largest = config.hidden * std::max({config.feature_width(), config.mlp_width, config.query_width()});
  return (2 * largest + 3 * config.hidden * config.hidden) * element_bytes;
}

double muon_flops(const DrafterConfig& config, int64_t shards) {
  std::vector<int64_t> flops(shards);
  for (const auto& [name, matrix] : view_by_name(config.backbone(), allocate_buckets(config, at::kMeta, shards))) {
    if (matrix.dim() == 1) continue;
    const auto [narrow, wide] = std::minmax({matrix.size(0), matrix.size(1)});
    const int64_t shard_size = static_cast<int64_t>(matrix.storage().nbytes()) / matrix.element_size() / shards;
    const int64_t start = matrix.storage_offset();
    for (int64_t shard = start / shard_size; shard * shard_size < start + matrix.numel(); ++shard) {
      flops[shard] += narrow * narrow * (4 * wide + 2 * narrow) * kIterations;
    }
  }
  return static_cast<double>(std::ranges::max(flops));
}

}  // namespace blockdraft
