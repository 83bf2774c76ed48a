// SwiGLU, forward and backward. The forward pass also takes the other gated activations, and can write its result in
// FP8.
#include "kernels/common/activation.cuh"
#include "kernels/gemm/quantise.cuh"
#include "kernels/rowwise/swiglu.h"

namespace blockdraft::kernels {
namespace {

constexpr int kThreads = 256;

template <Glu kKind>
__device__ Packed activate(const SwiGlu& a, const Bf16* gate_vector) {
  const Floats gate = load(gate_vector);
  const Floats up = load(gate_vector + a.width);
  return to_bf16(each([&](int j) {
    const GluTerms terms = terms_of(kKind, gate[j], up[j]);
    return terms.gate * fast_sigmoid(terms.logit) * terms.up;
  }));
}

/// Where this thread's vector is in a [rows, width] matrix.
__device__ int64_t own_offset() { return (int64_t{blockIdx.x} * kThreads + threadIdx.x) * kVectorSize; }

int64_t blocks_for(int64_t rows, int64_t width) { return ceil_div(rows * width, kThreads * kVectorSize); }

template <Glu kKind>
__global__ void swiglu_kernel(SwiGlu a) {
  const int64_t offset = own_offset();
  const int64_t row = offset / a.width;
  if (row < a.rows) store(a.out + offset, activate<kKind>(a, a.gate_up + row * a.width + offset));
}

template <Glu kKind>
__global__ void __launch_bounds__(kMaxQuantiseThreads) quantised_swiglu_kernel(SwiGlu a) {
  const Bf16* gates = a.gate_up + blockIdx.x * 2 * a.width;
  quantise_row(a.quantised, a.width, [&](int column) { return activate<kKind>(a, gates + column); });
}

__global__ void swiglu_backward_kernel(SwiGluBackward a) {
  const int64_t offset = own_offset();
  const int64_t row = offset / a.width;
  if (row >= a.rows) return;
  Bf16* gate_vector = a.gate_up + row * a.width + offset;
  const Floats grad = load(a.grad_out + offset);
  const Floats gate = load(gate_vector);
  const Floats up = load(gate_vector + a.width);
  const Floats open = each([&](int j) { return fast_sigmoid(gate[j]); });
  store(gate_vector, each([&](int j) { return grad[j] * up[j] * open[j] * (1 + gate[j] * (1 - open[j])); }));
  store(gate_vector + a.width, each([&](int j) { return grad[j] * gate[j] * open[j]; }));
}

/// The kind is a constant, which spares each value the arithmetic of the other kinds.
template <Glu kKind>
void forward(const SwiGlu& a, Stream stream) {
  if (a.out != nullptr) return launch(swiglu_kernel<kKind>, blocks_for(a.rows, a.width), kThreads, 0, stream, a);
  launch(quantised_swiglu_kernel<kKind>, a.rows, quantise_row_threads(a.width), quantise_row_bytes(a.width), stream, a);
}

}  // namespace

void run(const SwiGlu& arguments, Stream stream) {
  if (arguments.kind == Glu::kSwiGlu) return forward<Glu::kSwiGlu>(arguments, stream);
  if (arguments.kind == Glu::kGeGlu) return forward<Glu::kGeGlu>(arguments, stream);
  forward<Glu::kClampedSwiGlu>(arguments, stream);
}

void run(const SwiGluBackward& arguments, Stream stream) {
  launch(swiglu_backward_kernel, blocks_for(arguments.rows, arguments.width), kThreads, 0, stream, arguments);
}

}  // namespace blockdraft::kernels
