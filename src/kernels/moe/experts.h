// A mixture of experts as grouped GEMMs. Routing makes a token-expert pair for each expert that a token chooses; token
// t's pairs are numbered from t * chosen. Atomics decide the order of an expert's pairs, but no result depends on it.
#pragma once

#include "kernels/common/types.h"
#include "kernels/rowwise/glu.h"

namespace blockdraft::kernels {

constexpr int kMaxChosenExperts = 32;
/// What the hidden size and an expert's width must be multiples of.
constexpr int kExpertSizeMultiple = 64;

struct TokenExpertPairs {
  int32_t* counts;     // [experts], zeros before routing
  int32_t* of_expert;  // [experts, tokens]: the first counts[expert] are its pairs
  float* weights;      // [tokens * chosen]
  int tokens;
  int experts;
  int chosen;
};

struct RouteTokens {
  const Bf16* logits;  // [tokens, experts]
  bool renormalise;
  const float* scales;  // [experts], optional: of the weights
  TokenExpertPairs pairs;
};
void run(const RouteTokens& arguments, Stream stream);

/// As an ops::Linear holds four bits.
struct FourBitMatrices {
  enum ScaleType : uint8_t { kPowerOfTwo, kFp8, kFp16, kBf16, kFp32 };

  const uint8_t* codes;
  const void* scales;
  const uint8_t* zeros;  // null for floats
  const float* row_scales;
  ScaleType scale_type;
  int group;  // the columns that share a scale, a multiple of 8
};

/// Every expert's matrix, end to end: [experts * rows, inputs], in bf16, in FP8 or in four bits.
struct ExpertMatrices {
  const Bf16* values;
  const Fp8* codes;
  const float* scales;  // [rows], or if `in_blocks` [rows / 128, inputs / 128]
  int scale_stride;
  bool in_blocks;
  FourBitMatrices packed;
};

/// out[pair] = x[pair] W^T + bias; or, if `gated`, the activation of x[the pair's token] W^T + bias.
struct ExpertGemm {
  const Bf16* x;
  ExpertMatrices matrices;
  const Bf16* bias;  // [experts * rows], optional
  Bf16* out;
  int inputs;
  int outputs;
  bool gated;
  Glu activation;
  TokenExpertPairs pairs;
};
void run(const ExpertGemm& arguments, Stream stream);

/// The same on Hopper, for matrices in bf16 or FP8. Those in FP8 multiply `x_codes` in place of x.
struct HopperExpertGemm {
  ExpertGemm gemm;
  const Fp8* x_codes;
  const float* x_scales;  // one for each row
  int multiprocessors;
};
void run(const HopperExpertGemm& arguments, Stream stream);

/// out[token] = the weighted sum of its pairs' results + sigmoid(shared_gate[token]) * shared[token]
struct SumPairs {
  const Bf16* results;  // [pairs, width]
  const Bf16* shared;   // optional
  const Bf16* shared_gate;
  Bf16* out;
  int width;
  TokenExpertPairs pairs;
};
void run(const SumPairs& arguments, Stream stream);

}  // namespace blockdraft::kernels
