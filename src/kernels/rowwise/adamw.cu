// The gradient's sum of squares, and an AdamW update in one pass over the buffers.
#include <cmath>

#include "base/arithmetic.h"
#include "kernels/common/reduce.cuh"
#include "kernels/rowwise/adamw.h"

namespace blockdraft::kernels {
namespace {

constexpr int kThreads = 256;
constexpr int kValuesPerAccess = 4;  // values in one access, where the buffers' alignment allows

template <class T, int kCount>
struct alignas(sizeof(T) * kCount) Run {
  T values[kCount];
};

template <int kCount, class T>
__device__ auto& run_at(T* buffer, int64_t index) {
  using Element = Run<std::remove_const_t<T>, kCount>;
  return reinterpret_cast<std::conditional_t<std::is_const_v<T>, const Element, Element>*>(buffer)[index];
}

template <class... T>
bool aligned_for_vectors(const T*... buffers) {
  return ((reinterpret_cast<uintptr_t>(buffers) % (sizeof(T) * kValuesPerAccess) == 0) && ...);
}

template <int kCount>
__global__ void squared_norm_kernel(SquaredNorm a) {
  const int64_t runs = a.size / kCount;
  const int64_t thread = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  float sum = 0;
#pragma unroll 4
  for (int64_t index = thread; index < runs; index += a.blocks * kThreads) {
    const auto run = run_at<kCount>(a.values, index);
    float squares = 0;
    for (const float value : run.values) squares += value * value;
    sum += squares;
  }
  const int64_t left_over = runs * kCount + thread;
  if (left_over < a.size) sum += a.values[left_over] * a.values[left_over];
  sum = reduce_block(sum, Sum{});
  if (threadIdx.x == 0) a.partials[blockIdx.x] = sum;
}

/// Taken in double on the host, since 1 - beta loses its digits in float.
struct Coefficients {
  float rate;
  float eps;
  float kept_weight;
  float mean_share;
  float variance_share;
  float log_beta1;
  float log_beta2;
};

/// Updates runs [first, end).
template <int kCount>
__global__ void adamw_kernel(AdamW a, Coefficients c, int64_t first, int64_t end) {
  const int64_t index = first + int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (index >= end) return;
  const auto gradient = run_at<kCount>(a.gradient, index);
  auto master = run_at<kCount>(a.master, index);
  auto mean = run_at<kCount>(a.mean, index);
  auto variance = run_at<kCount>(a.variance, index);
  const float scale = *a.scale;
  const float deviation_correction = sqrtf(-expm1f(c.log_beta2 * *a.step));
  const float rate = c.rate * deviation_correction / -expm1f(c.log_beta1 * *a.step);
  Run<Bf16, kCount> weights;
#pragma unroll
  for (int j = 0; j < kCount; ++j) {
    const float grad = gradient.values[j] * scale;
    mean.values[j] += (grad - mean.values[j]) * c.mean_share;
    variance.values[j] += (grad * grad - variance.values[j]) * c.variance_share;
    const float deviation = sqrtf(variance.values[j]) + c.eps * deviation_correction;
    master.values[j] = master.values[j] * c.kept_weight - rate * __fdividef(mean.values[j], deviation);
    weights.values[j] = __float2bfloat16(master.values[j]);
  }
  if (scale == 0) return;
  run_at<kCount>(a.master, index) = master;
  run_at<kCount>(a.mean, index) = mean;
  run_at<kCount>(a.variance, index) = variance;
  run_at<kCount>(a.weights, index) = weights;
}

}  // namespace

void run(const SquaredNorm& arguments, Stream stream) {
  const auto kernel =
      aligned_for_vectors(arguments.values) ? squared_norm_kernel<kValuesPerAccess> : squared_norm_kernel<1>;
  launch(kernel, arguments.blocks, kThreads, 0, stream, arguments);
}

void run(const AdamW& a, Stream stream) {
  const Coefficients coefficients{.rate = static_cast<float>(a.learning_rate),
                                  .eps = static_cast<float>(a.eps),
                                  .kept_weight = static_cast<float>(1 - a.learning_rate * a.weight_decay),
                                  .mean_share = static_cast<float>(1 - a.beta1),
                                  .variance_share = static_cast<float>(1 - a.beta2),
                                  .log_beta1 = static_cast<float>(std::log(a.beta1)),
                                  .log_beta2 = static_cast<float>(std::log(a.beta2))};
  const int64_t runs =
      aligned_for_vectors(a.gradient, a.master, a.mean, a.variance, a.weights) ? a.size / kValuesPerAccess : 0;
  const int64_t done = runs * kValuesPerAccess;
  launch(adamw_kernel<kValuesPerAccess>, ceil_div(runs, kThreads), kThreads, 0, stream, a, coefficients, int64_t{0},
         runs);
  launch(adamw_kernel<1>, ceil_div(a.size - done, kThreads), kThreads, 0, stream, a, coefficients, done, a.size);
}

}  // namespace blockdraft::kernels
