#include "ops/experts.h"

#include <ATen/ops/linear.h>
#include <ATen/ops/silu.h>
#include <ATen/ops/where.h>
#include <ATen/ops/zeros_like.h>

namespace blockdraft::ops {
namespace {

Tensor twin(const Tensor& x, const Tensor& router_logits, const Experts& experts, const SharedExpert& shared) {
  const int64_t count = router_logits.size(1);
  const Tensor choices = router_logits.argsort(/*stable=*/true, 1, /*descending=*/true).narrow(1, 0, experts.chosen);
  Tensor weights = router_logits.softmax(1, at::kFloat).gather(1, choices);
  if (experts.renormalise) weights /= weights.sum(1, true);

  Tensor sum = shared.out.defined() ? shared.out * shared.gate.to(at::kFloat).sigmoid() : at::zeros_like(x, at::kFloat);
  const std::vector<Tensor> gate_up = experts.gate_up.weight.chunk(count);
  const std::vector<Tensor> down = experts.down.weight.chunk(count);
  for (int64_t expert = 0; expert < count; ++expert) {
    const Tensor chose = choices == expert;
    const Tensor tokens = at::where(chose)[0];
    if (tokens.numel() == 0) continue;
    const std::vector<Tensor> halves = at::linear(x.index_select(0, tokens), gate_up[expert]).chunk(2, 1);
    const Tensor out = at::linear(at::silu(halves[0]) * halves[1], down[expert]);
    sum.index_add_(0, tokens, out * weights.masked_select(chose).unsqueeze(1));
  }
  return sum.to(x.dtype());
}

}  // namespace

Tensor mix_experts(const Backend& backend, const Tensor& x, const Tensor& router_logits, const Experts& experts,
                   const SharedExpert& shared) {
  backend.fuses("experts", false);
  return twin(x, router_logits, experts, shared);
}

}  // namespace blockdraft::ops
