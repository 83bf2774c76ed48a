// One block per row.
#include "kernels/loss/logits.cuh"
#include "kernels/gemm/quantise.cuh"

namespace blockdraft::kernels {
namespace {

using namespace over_logits;

/// How far a logit may exceed the reference of its exponential. Sums of 2^20 such terms are far from overflow.
constexpr float kHeadroom = 40;

/// exp(logits - reference) with 0 for the label, which is added to `sum`.
__device__ Floats wrong_odds(const Floats& logits, float reference, int column, int label, float& sum) {
  Floats odds = each([&](int j) { return fast_exp2((logits[j] - reference) * kLog2E); });
  if (column == label / kVectorSize * kVectorSize)
    odds = each([&](int j) { return column + j == label ? 0 : odds[j]; });
#pragma unroll
  for (int j = 0; j < kVectorSize; ++j) sum += odds[j];
  return odds;
}

/// Multiplies this thread's vectors before column `end`.
__device__ void rescale(Bf16* row, int end, float factor) {
#pragma unroll 1
  for (int column = threadIdx.x * kVectorSize; column < end; column += kStep) {
    const Floats odds = load(row + column);
    store(row + column, each([&](int j) { return odds[j] * factor; }));
  }
}

/// `wrong` is the sum of exp(logit - reference) over the wrong tokens, each of which was stored times `gain`.
__device__ void report(const CrossEntropy& a, float label_logit, float reference, float wrong, float gain, int best) {
  if (threadIdx.x != 0) return;
  const float total = wrong + expf(label_logit - reference);
  a.scale[blockIdx.x] = 1 / (total * gain);
  a.miss[blockIdx.x] = wrong / total;
  a.loss[blockIdx.x] = logf(total) + (reference - label_logit);
  a.best[blockIdx.x] = best;
}

/// The row's product is made of whatever its buffer holds, and is ignored.
__device__ void report_unlabelled(const CrossEntropy& a) {
  if (threadIdx.x != 0) return;
  a.scale[blockIdx.x] = a.miss[blockIdx.x] = a.loss[blockIdx.x] = 0;
  a.best[blockIdx.x] = 0;
}

/// Reads and writes each logit once. The reference is the label's logit; a thread that meets one far above it moves
/// its reference there and rescales what it wrote, which takes a loss above kHeadroom.
__global__ void __launch_bounds__(kThreads, 2) cross_entropy_kernel(CrossEntropy a) {
  Bf16* row = a.logits.values + blockIdx.x * a.logits.row_stride;
  const int label = a.labels[blockIdx.x];
  if (label < 0) return report_unlabelled(a);
  const float label_logit = __bfloat162float(row[label]);
  __syncthreads();  // before it is overwritten

  Top top;
  float reference = label_logit;
  float wrong = 0;
  const auto move_reference = [&](float to, int written) {
    const float factor = expf(reference - to);
    rescale(row, written, factor);
    wrong *= factor;
    reference = to;
  };
  for_own_vectors(row, a.logits.vocabulary, [&](int column, const Floats& logits) {
    top.meet(column, logits);
    if (top.logit > reference + kHeadroom) move_reference(top.logit, column);
    store(row + column, wrong_odds(logits, reference, column, label, wrong));
  });
  const float highest = reduce_block(reference, Max{});
  if (highest > reference) move_reference(highest, a.logits.vocabulary);
  report(a, label_logit, reference, reduce_block(wrong, Sum{}), 1, top.of_block().token);
}

/// FP8 has no range to spare, so this finds the largest logit first.
__global__ void __launch_bounds__(kThreads, 2) quantised_cross_entropy_kernel(CrossEntropy a) {
  const int64_t start = blockIdx.x * a.logits.row_stride;
  const Bf16* row = a.logits.values + start;
  const int label = a.labels[blockIdx.x];
  if (label < 0) return report_unlabelled(a);
  Top top;
  for_own_vectors(row, a.logits.vocabulary, [&](int column, const Floats& logits) { top.meet(column, logits); });
  top = top.of_block();
  float wrong = 0;
  for_own_vectors(row, a.logits.vocabulary, [&](int column, const Floats& logits) {
    store_fp8(a.quantised + start + column, wrong_odds(logits, top.logit, column, label, wrong), kFp8Max);
  });
  report(a, __bfloat162float(row[label]), top.logit, reduce_block(wrong, Sum{}), kFp8Max, top.token);
}

__global__ void hidden_gradient_kernel(HiddenGradient a) {
  const int64_t row = blockIdx.x;
  const int label = a.labels[row];
  const float scale = a.scale != nullptr ? a.scale[row] : 1;
  const float miss = a.miss[row];
  for (int column = threadIdx.x * kVectorSize; column < a.width; column += blockDim.x * kVectorSize) {
    Floats gradient{};
    if (label >= 0) {
      const Floats product = load(a.product + row * a.width + column);
      const Floats right = load(a.weight + label * a.width + column);
      const Floats centre = a.centre != nullptr ? load(a.centre + column) : Floats{};
      gradient = each([&](int j) { return scale * product[j] - miss * (right[j] - centre[j]); });
    }
    store(a.out + row * a.width + column, gradient);
  }
}

__global__ void __launch_bounds__(kThreads) likeliest_kernel(Likeliest a) {
  Top top;
  for_own_vectors(a.logits.values + blockIdx.x * a.logits.row_stride, a.logits.vocabulary,
                  [&](int column, const Floats& logits) { top.meet(column, logits); });
  top = top.of_block();
  if (threadIdx.x == 0) a.best[blockIdx.x] = top.token;
}

}  // namespace

void run(const CrossEntropy& arguments, Stream stream) {
  const auto kernel = arguments.quantised != nullptr ? quantised_cross_entropy_kernel : cross_entropy_kernel;
  launch(kernel, arguments.logits.rows, kThreads, 0, stream, arguments);
}

void run(const HiddenGradient& arguments, Stream stream) {
  launch(hidden_gradient_kernel, arguments.rows, 128, 0, stream, arguments);
}

void run(const Likeliest& arguments, Stream stream) {
  launch(likeliest_kernel, arguments.logits.rows, kThreads, 0, stream, arguments);
}

}  // namespace blockdraft::kernels
