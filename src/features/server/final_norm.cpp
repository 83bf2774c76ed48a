#include "features/server/final_norm.h"

namespace blockdraft {

using at::Tensor;

std::vector<FinalNorm> FinalNorm::candidates(const StoredVocabulary& stored, double eps) {
  const double multiplier = stored.logits().soft_cap > 0 ? 1 : stored.logits().multiplier;
  const Tensor bias = stored.norm_bias().defined() ? stored.norm_bias().mul(multiplier) : Tensor();
  std::vector<FinalNorm> norms;
  for (const bool centres : {bias.defined(), !bias.defined()}) {
    for (const int offset : {0, 1}) {  // Gemma stores its gains less 1
      norms.push_back({centres, eps, stored.norm_weight().add(offset).mul(multiplier), bias});
    }
  }
  return norms;
}

FinalNorm FinalNorm::to(at::Device device) const {
  return {centres, eps, gain.to(device), bias.defined() ? bias.to(device) : bias};
}

Tensor FinalNorm::apply(const Tensor& states) const {
  Tensor values = states.to(at::kFloat, /*non_blocking=*/false, /*copy=*/true);
  if (centres) values.sub_(values.mean(1, /*keepdim=*/true));
  values.mul_(values.square().mean(1, /*keepdim=*/true).add_(eps).rsqrt_()).mul_(gain);
  return bias.defined() ? values.add_(bias) : values;
}

}  // namespace blockdraft
