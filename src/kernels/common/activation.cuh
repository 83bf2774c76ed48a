// Activation functions, from the GPU's approximate exp2 and reciprocal.
#pragma once

#include "kernels/common/ptx.cuh"
#include "kernels/rowwise/glu.h"

namespace blockdraft::kernels {

__device__ inline float fast_exp(float x) { return fast_exp2(x * kLog2E); }
__device__ inline float fast_sigmoid(float x) { return fast_reciprocal(1 + fast_exp(-x)); }
__device__ inline float fast_silu(float x) { return x * fast_sigmoid(x); }

/// Every gated activation is gate * sigmoid(logit) * up.
struct GluTerms {
  float gate;
  float logit;
  float up;
};

__device__ inline GluTerms terms_of(Glu kind, float gate, float up) {
  if (kind == Glu::kSwiGlu) return {gate, gate, up};
  if (kind == Glu::kGeGlu) return {gate, 1.5957691F * gate * (1 + 0.044715F * gate * gate), up};
  const float clamped = fminf(gate, kGluLimit);
  return {clamped, kGluSlope * clamped, fmaxf(fminf(up, kGluLimit), -kGluLimit) + 1};
}

__device__ inline float fast_glu(Glu kind, float gate, float up) {
  const GluTerms terms = terms_of(kind, gate, up);
  return terms.gate * fast_sigmoid(terms.logit) * terms.up;
}

}  // namespace blockdraft::kernels
