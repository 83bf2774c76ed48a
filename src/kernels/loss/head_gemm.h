// The head on Hopper: a GEMM whose epilogue starts the softmax, so that the loss reads few of the logits again.
#pragma once

#include "kernels/gemm/wide_gemm.h"
#include "kernels/loss/head.h"

namespace blockdraft::kernels {

/// Of one row's logits in one tile of kWideTileColumns tokens, after they were rounded to bf16.
struct alignas(8) TileSummary {
  float peak;  // the largest
  float sum;   // of exp(logit - peak)
};

/// The operands are contiguous, and their rows are aligned to 16 bytes. The vocabulary is a multiple of 8.
struct HeadGemm {
  const void* hidden;          // [rows, width], in FP8 if it has scales and in bf16 otherwise
  const void* weight;          // [vocabulary, width], likewise
  const float* hidden_scales;  // [rows]
  const float* weight_scales;  // [vocabulary], aligned to 16 bytes
  Logits logits;
  TileSummary* summaries;  // [rows, tiles]
  int row_bytes;           // of both operands
  int multiprocessors;
};
void run(const HeadGemm& arguments, Stream stream);

constexpr int kMaxSummarisedVocabulary = 1024 * kWideTileColumns;

/// SampledCrossEntropy for the results of a HeadGemm. It lays out the terms in the order of their tokens.
struct SummarisedCrossEntropy {
  SampledCrossEntropy loss;
  const TileSummary* summaries;
};
void run(const SummarisedCrossEntropy& arguments, Stream stream);

}  // namespace blockdraft::kernels
