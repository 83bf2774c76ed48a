// SwiGLU, forward and backward. Both can write their results in FP8, and the forward pass also takes the other gated
// activations.
#include "kernels/common/activation.cuh"
#include "kernels/common/early_launch.cuh"
#include "kernels/gemm/quantise.cuh"
#include "kernels/rowwise/swiglu.h"

namespace blockdraft::kernels {
namespace {

constexpr int kThreads = 256;

template <Glu kKind>
__device__ Packed activate(const SwiGlu& a, const Bf16* gate_vector) {
  const Floats gate = load(gate_vector);
  const Floats up = load(gate_vector + a.width);
  return to_bf16(each([&](int j) { return fast_glu(kKind, gate[j], up[j]); }));
}

/// Where this thread's vector is in a [rows, width] matrix.
__device__ int64_t own_offset() { return (int64_t{blockIdx.x} * kThreads + threadIdx.x) * kVectorSize; }

int64_t blocks_for(int64_t rows, int64_t width) { return ceil_div(rows * width, kThreads * kVectorSize); }

template <Glu kKind>
__global__ void swiglu_kernel(SwiGlu a) {
  begin_in_turn();
  const int64_t offset = own_offset();
  const int64_t row = offset / a.width;
  if (row < a.rows) store(a.out + offset, activate<kKind>(a, a.gate_up + row * a.width + offset));
}

template <Glu kKind>
__global__ void __launch_bounds__(kMaxQuantiseThreads) quantised_swiglu_kernel(SwiGlu a) {
  const Bf16* gates = a.gate_up + blockIdx.x * 2 * a.width;
  quantise_row(a.quantised, a.width, [&](int column) { return activate<kKind>(a, gates + column); });
}

struct Gradients {
  Packed gate;
  Packed up;
};

__device__ Gradients gradients_at(const SwiGluBackward& a, int64_t row, int column) {
  const Floats grad = load(a.grad_out + row * a.width + column);
  const Floats gate = load(a.gate_up + 2 * row * a.width + column);
  const Floats up = load(a.gate_up + (2 * row + 1) * a.width + column);
  const Floats open = each([&](int j) { return fast_sigmoid(gate[j]); });
  return {to_bf16(each([&](int j) { return grad[j] * up[j] * open[j] * (1 + gate[j] * (1 - open[j])); })),
          to_bf16(each([&](int j) { return grad[j] * gate[j] * open[j]; }))};
}

__global__ void swiglu_backward_kernel(SwiGluBackward a) {
  const int64_t offset = own_offset();
  const int64_t row = offset / a.width;
  if (row >= a.rows) return;
  const Gradients gradients = gradients_at(a, row, offset - row * a.width);
  store(a.gate_up + row * a.width + offset, gradients.gate);
  store(a.gate_up + (row + 1) * a.width + offset, gradients.up);
}

__global__ void __launch_bounds__(kMaxQuantiseThreads, 2) quantised_swiglu_backward_kernel(SwiGluBackward a) {
  const int width = a.width;
  const int step = blockDim.x * kVectorSize;
  PendingRow pending;
  for (int first = threadIdx.x * kVectorSize; first < width; first += kQuantiseBatch * step) {
    Gradients batch[kQuantiseBatch];
#pragma unroll
    for (int i = 0; i < kQuantiseBatch; ++i)
      batch[i] = gradients_at(a, blockIdx.x, first + i * step < width ? first + i * step : first);
#pragma unroll
    for (int i = 0; i < kQuantiseBatch; ++i) {
      if (first + i * step >= width) break;
      pending.put(first + i * step, batch[i].gate);
      pending.put(width + first + i * step, batch[i].up);
    }
  }
  pending.write(a.quantised, 2 * width);
}

/// The kind is a constant, which spares each value the arithmetic of the other kinds.
template <Glu kKind>
void forward(const SwiGlu& a, Stream stream) {
  if (a.out != nullptr) return launch_early(swiglu_kernel<kKind>, blocks_for(a.rows, a.width), kThreads, 0, stream, a);
  launch(quantised_swiglu_kernel<kKind>, a.rows, quantise_row_threads(a.width), quantise_row_bytes(a.width), stream, a);
}

}  // namespace

void run(const SwiGlu& arguments, Stream stream) {
  if (arguments.kind == Glu::kSwiGlu) return forward<Glu::kSwiGlu>(arguments, stream);
  if (arguments.kind == Glu::kGeGlu) return forward<Glu::kGeGlu>(arguments, stream);
  forward<Glu::kClampedSwiGlu>(arguments, stream);
}

void run(const SwiGluBackward& a, Stream stream) {
  if (a.quantised.values == nullptr)
    return launch(swiglu_backward_kernel, blocks_for(a.rows, a.width), kThreads, 0, stream, a);
  launch(quantised_swiglu_backward_kernel, a.rows, quantise_row_threads(a.width), quantise_row_bytes(2 * a.width),
         stream, a);
}

}  // namespace blockdraft::kernels
