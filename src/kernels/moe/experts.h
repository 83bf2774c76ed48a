// A mixture of experts as grouped matrix products. A visit is one token's trip through one of its experts; token t's
// are numbered from t * chosen. Atomics order each expert's visits, but no result depends on that order.
#pragma once

#include "kernels/common/types.h"

namespace blockdraft::kernels {

constexpr int kMaxChosenExperts = 32;
/// What the hidden size and an expert's width must be multiples of.
constexpr int kExpertHiddenMultiple = 128;
constexpr int kExpertWidthMultiple = 64;

struct Visits {
  int32_t* counts;     // [experts], zeros before routing
  int32_t* of_expert;  // [experts, tokens]: the first counts[expert] are its visits
  float* weights;      // [tokens * chosen]
  int tokens;
  int experts;
  int chosen;
};

struct RouteTokens {
  const Bf16* logits;  // [tokens, experts]
  bool renormalise;
  Visits visits;
};
void run(const RouteTokens& arguments, Stream stream);

/// Every expert's matrix, end to end: [experts * rows, inputs], in bf16 or else in FP8.
struct ExpertMatrices {
  const Bf16* wide;
  const Fp8* codes;
  const float* scales;  // [rows], or if `in_blocks` [rows / 128, inputs / 128]
  int scale_stride;
  bool in_blocks;
};

/// out[visit] = x[visit] W^T; or, if `gated`, the SwiGLU of x[visit's token] W^T.
struct ExpertGemm {
  const Bf16* x;
  ExpertMatrices matrices;
  Bf16* out;
  int inputs;
  int outputs;
  bool gated;
  Visits visits;
};
void run(const ExpertGemm& arguments, Stream stream);

/// out[token] = the weighted sum of its visits' results + sigmoid(shared_gate[token]) * shared[token]
struct SumVisits {
  const Bf16* results;  // [visits, width]
  const Bf16* shared;   // optional
  const Bf16* shared_gate;
  Bf16* out;
  int width;
  Visits visits;
};
void run(const SumVisits& arguments, Stream stream);

}  // namespace blockdraft::kernels
