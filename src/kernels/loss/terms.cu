// Samples the terms of a product with the head, and sums them.
#include "base/arithmetic.h"
#include "kernels/loss/terms.cuh"

namespace blockdraft::kernels {
namespace {

using namespace over_logits;

constexpr int kSumThreads = 128;
constexpr int kTermsInFlight = 8;

/// Grid: rows.
__global__ void __launch_bounds__(kThreads, 2) sample_terms_kernel(SampleTerms a) {
  const Bf16* row = a.factors + blockIdx.x * a.row_stride;
  float magnitude = 0;
  for_own_vectors(row, a.vocabulary, [&](int column, const Floats& factors) {
#pragma unroll
    for (int j = 0; j < kVectorSize; ++j) magnitude += column + j < a.vocabulary ? fabsf(factors[j]) : 0;
  });
  write_terms(row, a.vocabulary, magnitude, [](float factor, int /*token*/) { return factor; }, a.out);
}

/// Grid: rows, parts of the width. A term with no factor is not read.
__global__ void __launch_bounds__(kSumThreads) sum_terms_kernel(SumTerms a) {
  const int64_t row = blockIdx.x;
  const int column = (blockIdx.y * kSumThreads + threadIdx.x) * kVectorSize;
  if (column >= a.width) return;
  const int32_t* tokens = a.terms.tokens + row * a.terms.count;
  const float* factors = a.terms.factors + row * a.terms.count;
  Floats sum{};
  for (int first = 0; first < a.terms.count; first += kTermsInFlight) {
    float factor[kTermsInFlight];
    Packed weights[kTermsInFlight];
#pragma unroll
    for (int i = 0; i < kTermsInFlight; ++i) {
      factor[i] = first + i < a.terms.count ? factors[first + i] : 0;
      weights[i] = factor[i] != 0 ? load_packed(a.weight + tokens[first + i] * a.width + column) : Packed{};
    }
#pragma unroll
    for (int i = 0; i < kTermsInFlight; ++i) {
      const Floats weight = to_floats(weights[i]);
      sum = each([&](int j) { return sum[j] + factor[i] * weight[j]; });
    }
  }
  store(a.out + row * a.width + column, sum);
}

}  // namespace

void run(const SampleTerms& arguments, Stream stream) {
  launch(sample_terms_kernel, arguments.rows, kThreads, 0, stream, arguments);
}

void run(const SumTerms& arguments, Stream stream) {
  const dim3 grid(arguments.rows, ceil_div(arguments.width, kSumThreads * kVectorSize));
  launch(sum_terms_kernel, grid, kSumThreads, 0, stream, arguments);
}

}  // namespace blockdraft::kernels
