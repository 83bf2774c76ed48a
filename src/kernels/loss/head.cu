// Cross-entropy, the gradient of the hidden states, argmax and top-k. A thread block takes one row; head.h has the
// equations.
#include "kernels/gemm/quantise.cuh"
#include "kernels/loss/sampled_cross_entropy.cuh"

namespace blockdraft::kernels {
namespace {

using namespace over_logits;

/// How far a logit may exceed the offset that is subtracted before exp. Sums of 2^20 such terms are far from overflow.
constexpr float kHeadroom = 40;

/// exp(logits - offset) with 0 for the label, which is added to `sum`.
__device__ Floats wrong_odds(const Floats& logits, float offset, int column, int label, float& sum) {
  Floats odds = each([&](int j) { return fast_exp2((logits[j] - offset) * kLog2E); });
  if (column == label / kVectorSize * kVectorSize)
    odds = each([&](int j) { return column + j == label ? 0 : odds[j]; });
#pragma unroll
  for (int j = 0; j < kVectorSize; ++j) sum += odds[j];
  return odds;
}

__device__ Top own_top(const Bf16* row, int vocabulary) {
  Top top;
  for_own_vectors(row, vocabulary, [&](int column, const Floats& logits) { top.meet(column, logits); });
  return top;
}

/// Multiplies this thread's vectors before column `end`.
__device__ void rescale(Bf16* row, int end, float factor) {
#pragma unroll 1
  for (int column = threadIdx.x * kVectorSize; column < end; column += kStep) {
    const Floats odds = load(row + column);
    store(row + column, each([&](int j) { return odds[j] * factor; }));
  }
}

/// `wrong` is the sum of exp(logit - offset) over the wrong tokens, each of which was stored times `gain`.
__device__ void report(const CrossEntropy& a, float label_logit, float offset, float wrong, float gain, int best) {
  if (threadIdx.x != 0) return;
  const float total = wrong + expf(label_logit - offset);
  a.scale[blockIdx.x] = 1 / (total * gain);
  a.miss[blockIdx.x] = wrong / total;
  a.loss[blockIdx.x] = logf(total) + (offset - label_logit);
  a.best[blockIdx.x] = best;
}

/// For a row without a label. Its logits still enter the backward GEMM, but hidden_gradient_kernel ignores the result.
__device__ void report_unlabelled(const CrossEntropy& a) {
  write_no_candidates(a.candidates);
  if (threadIdx.x != 0) return;
  a.scale[blockIdx.x] = a.miss[blockIdx.x] = a.loss[blockIdx.x] = 0;
  a.best[blockIdx.x] = 0;
}

/// Reads and writes each logit once. The offset starts at the label's logit. A thread that meets a logit far above it
/// moves its offset there and rescales what it has written, which happens only at a loss above kHeadroom.
__global__ void __launch_bounds__(kThreads, 2) cross_entropy_kernel(CrossEntropy a) {
  Bf16* row = a.logits.values + blockIdx.x * a.logits.row_stride;
  const int label = a.labels[blockIdx.x];
  if (label < 0) return report_unlabelled(a);
  const float label_logit = __bfloat162float(row[label]);
  __syncthreads();  // before it is overwritten

  Top top;
  float offset = label_logit;
  float wrong = 0;
  const auto move_offset = [&](float to, int written) {
    const float factor = expf(offset - to);
    rescale(row, written, factor);
    wrong *= factor;
    offset = to;
  };
  for_own_vectors(row, a.logits.vocabulary, [&](int column, const Floats& logits) {
    top.meet(column, logits);
    if (top.logit > offset + kHeadroom) move_offset(top.logit, column);
    store(row + column, wrong_odds(logits, offset, column, label, wrong));
  });
  const float highest = reduce_block(offset, Max{});
  if (highest > offset) move_offset(highest, a.logits.vocabulary);
  report(a, label_logit, offset, reduce_block(wrong, Sum{}), 1, top.of_block().token);
}

/// Finds the largest logit first. FP8 needs that since it has no range to spare, and the candidates since they must be
/// read before the logits are overwritten.
template <bool kQuantised>
__global__ void __launch_bounds__(kThreads, 2) two_pass_cross_entropy_kernel(CrossEntropy a) {
  const int64_t start = blockIdx.x * a.logits.row_stride;
  Bf16* row = a.logits.values + start;
  const int label = a.labels[blockIdx.x];
  if (label < 0) return report_unlabelled(a);
  const float label_logit = __bfloat162float(row[label]);
  Top top = own_top(row, a.logits.vocabulary);
  if (a.candidates.count > 0) write_candidates(row, a.logits.vocabulary, top, label, a.candidates);
  top = top.of_block();
  float wrong = 0;
  for_own_vectors(row, a.logits.vocabulary, [&](int column, const Floats& logits) {
    const Floats odds = wrong_odds(logits, top.logit, column, label, wrong);
    if constexpr (kQuantised) {
      store_fp8(a.quantised + start + column, odds, kFp8Max);
    } else {
      store(row + column, odds);
    }
  });
  report(a, label_logit, top.logit, reduce_block(wrong, Sum{}), kQuantised ? kFp8Max : 1, top.token);
}

/// Reads each logit once. A thread's sum is relative to the largest logit that it has met.
__global__ void __launch_bounds__(kThreads, 2) sampled_cross_entropy_kernel(SampledCrossEntropy a) {
  const Bf16* row = a.logits.values + blockIdx.x * a.logits.row_stride;
  const int label = a.labels[blockIdx.x];
  if (label < 0) return write_unlabelled(a);
  Top own;
  float wrong = 0;
  for_own_vectors(row, a.logits.vocabulary, [&](int column, const Floats& logits) {
    const float before = own.logit;
    own.meet(column, logits);
    wrong *= fast_exp(before - own.logit);
    wrong_odds(logits, own.logit, column, label, wrong);
  });
  if (a.candidates.count > 0) write_candidates(row, a.logits.vocabulary, own, label, a.candidates);
  const Top top = own.of_block();
  wrong *= fast_exp(own.logit - top.logit);
  const Softmax softmax(row, label, top.logit, reduce_block(wrong, Sum{}));
  if (threadIdx.x == 0) {
    a.loss[blockIdx.x] = softmax.loss();
    a.best[blockIdx.x] = top.token;
  }
  const auto gradient_of = [&](float logit, int token) { return softmax.gradient(logit, token); };
  const bool has_label = label / kVectorSize % kThreads == static_cast<int>(threadIdx.x);
  write_terms(row, a.logits.vocabulary, softmax.magnitude(wrong, has_label), gradient_of, a.terms);
}

__global__ void hidden_gradient_kernel(HiddenGradient a) {
  const int64_t row = blockIdx.x;
  const int label = a.labels[row];
  const float scale = a.scale != nullptr ? a.scale[row] : 1;
  const float miss = a.miss[row];
  for (int column = threadIdx.x * kVectorSize; column < a.width; column += blockDim.x * kVectorSize) {
    Floats gradient{};
    if (label >= 0) {
      const Floats wrong_sum = load(a.wrong_sum + row * a.width + column);
      const Floats right = load(a.weight + label * a.width + column);
      const Floats centre = a.centre != nullptr ? load(a.centre + column) : Floats{};
      gradient = each([&](int j) { return scale * wrong_sum[j] - miss * (right[j] - centre[j]); });
    }
    store(a.out + row * a.width + column, gradient);
  }
}

__global__ void __launch_bounds__(kThreads) likeliest_kernel(Likeliest a) {
  const Top top = own_top(a.logits.values + blockIdx.x * a.logits.row_stride, a.logits.vocabulary).of_block();
  if (threadIdx.x == 0) a.best[blockIdx.x] = top.token;
}

__global__ void __launch_bounds__(kThreads, 2) top_candidates_kernel(TopCandidates a) {
  const Bf16* row = a.logits.values + blockIdx.x * a.logits.row_stride;
  const int label = a.labels != nullptr ? a.labels[blockIdx.x] : -1;
  if (a.labels != nullptr && label < 0) return write_no_candidates(a.out);
  write_candidates(row, a.logits.vocabulary, own_top(row, a.logits.vocabulary), label, a.out);
}

}  // namespace

void run(const CrossEntropy& arguments, Stream stream) {
  void (*kernel)(CrossEntropy) = cross_entropy_kernel;
  if (arguments.candidates.count > 0) kernel = two_pass_cross_entropy_kernel<false>;
  if (arguments.quantised != nullptr) kernel = two_pass_cross_entropy_kernel<true>;
  launch(kernel, arguments.logits.rows, kThreads, 0, stream, arguments);
}

void run(const SampledCrossEntropy& arguments, Stream stream) {
  launch(sampled_cross_entropy_kernel, arguments.logits.rows, kThreads, 0, stream, arguments);
}

void run(const HiddenGradient& arguments, Stream stream) {
  launch(hidden_gradient_kernel, arguments.rows, 128, 0, stream, arguments);
}

void run(const Likeliest& arguments, Stream stream) {
  launch(likeliest_kernel, arguments.logits.rows, kThreads, 0, stream, arguments);
}

void run(const TopCandidates& arguments, Stream stream) {
  launch(top_candidates_kernel, arguments.logits.rows, kThreads, 0, stream, arguments);
}

}  // namespace blockdraft::kernels
