// Cross-entropy over rows of logits.
//
// The gradient of a row's hidden state is  scale * sum_v e_v W_v  -  miss * W_label,  where v runs over the wrong
// tokens, scale * e_v is their probability, and miss is the sum of these. Leaving the scale for after the GEMM lets
// e overwrite the logits as they are read, and leaving the label out keeps e within the range of FP8.
#pragma once

#include "kernels/loss/terms.h"

namespace blockdraft::kernels {

struct Logits {
  Bf16* values;        // [rows, vocabulary]
  int64_t row_stride;  // a multiple of 8; what lies past the vocabulary is ignored, and may be overwritten
  int64_t rows;
  int64_t vocabulary;
};

constexpr int kMaxFusedCandidates = 32;

/// Each row's likeliest tokens, as ops/loss/candidates.h specifies them.
struct Candidates {
  int32_t* tokens;  // [rows, count]
  float* logits;    // [rows, count]
  int count;        // at most kMaxFusedCandidates and the vocabulary
};

struct CrossEntropy {
  Logits logits;          // overwritten with e, unless that is wanted in FP8
  const int32_t* labels;  // [rows]; a negative one gives zeros
  Fp8* quantised;         // optional, laid out as the logits: e
  float* scale;           // this and the rest are [rows]
  float* miss;
  float* loss;
  int32_t* best;
  Candidates candidates;  // none if their count is 0
};
void run(const CrossEntropy& arguments, Stream stream);

/// The same loss, with a sample of the terms of the gradient. It leaves the logits as they are.
struct SampledCrossEntropy {
  Logits logits;
  const int32_t* labels;
  float* loss;
  int32_t* best;
  Candidates candidates;
  Terms terms;
};
void run(const SampledCrossEntropy& arguments, Stream stream);

struct HiddenGradient {
  const Bf16* wrong_sum;  // [rows, width]: sum_v e_v W_v
  const Bf16* weight;     // [vocabulary, width]
  const Bf16* centre;     // [width], optional: what was subtracted from each row of the weight
  const int32_t* labels;
  const float* scale;  // optional, if the GEMM has not applied it
  const float* miss;
  Bf16* out;  // [rows, width]
  int64_t rows;
  int64_t width;  // a multiple of 8
};
void run(const HiddenGradient& arguments, Stream stream);

struct Likeliest {
  Logits logits;
  int32_t* best;  // [rows]
};
void run(const Likeliest& arguments, Stream stream);

struct TopCandidates {
  Logits logits;
  const int32_t* labels;  // [rows], optional
  Candidates out;
};
void run(const TopCandidates& arguments, Stream stream);

}  // namespace blockdraft::kernels
