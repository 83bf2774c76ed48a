// Choosing tokens from rows of logits; ops/decode/sampling.h gives the meanings.
#pragma once

#include "base/random.h"
#include "kernels/common/types.h"

namespace blockdraft::kernels {

constexpr int kMaxCandidates = 1024;
constexpr int kMaxVocabulary = 1 << 24;

/// The draw that decides a token's Gumbel noise, -log(-log(1 - draw)). It is finest where the noise is largest.
constexpr float uniform_draw(uint64_t position_key, int token) {
  const float draw = (static_cast<float>(mix(position_key, token) >> 32U) + 0.5F) * 0x1p-32F;
  return draw < 1 ? draw : 1 - 0x1p-24F;
}

/// The noise lies between -2.9 and 22.9, so it cannot lift a token that is this far behind the best.
constexpr float kNoiseRange = 26;

struct Sample {
  const Bf16* logits;  // [rows, vocabulary]
  int64_t stride;
  int rows;
  int vocabulary;
  float temperature;
  int top_k;
  float top_p;
  const int64_t* keys;       // [rows / rows_per_key]
  const int32_t* positions;  // [rows]
  int rows_per_key;
  int32_t* tokens;  // [rows]
};
void run(const Sample& arguments, Stream stream);

struct LikeliestTokens {
  const Bf16* logits;  // [rows, vocabulary]
  int64_t stride;
  int rows;
  int vocabulary;
  int count;
  int32_t* tokens;   // [rows, count]
  float* log_probs;  // [rows, count]
};
void run(const LikeliestTokens& arguments, Stream stream);

}  // namespace blockdraft::kernels
