// A sample of the terms of a product with the head; ops/loss/terms.h gives the meanings.
#pragma once

#include "kernels/common/types.h"

namespace blockdraft::kernels {

constexpr int kMaxTerms = 1024;
/// 2^32 over the golden ratio. Its multiples spread evenly over the 32-bit numbers.
constexpr uint32_t kGoldenStep = 0x9e3779b9U;

struct Terms {
  int32_t* tokens;  // [rows, count]
  float* factors;   // [rows, count]
  int count;        // at most kMaxTerms
};

struct SampleTerms {
  const Bf16* factors;  // [rows, vocabulary], laid out as Logits
  int64_t row_stride;
  int64_t rows;
  int vocabulary;
  Terms out;
};
void run(const SampleTerms& arguments, Stream stream);

struct SumTerms {
  Terms terms;
  const Bf16* weight;  // [vocabulary, width]
  Bf16* out;           // [rows, width]
  int64_t rows;
  int64_t width;  // a multiple of 8
};
void run(const SumTerms& arguments, Stream stream);

}  // namespace blockdraft::kernels
