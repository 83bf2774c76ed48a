// Gated attention's output gate, x * sigmoid(gate).
#include "kernels/common/activation.cuh"
#include "kernels/common/early_launch.cuh"
#include "kernels/gemm/quantise.cuh"
#include "kernels/rowwise/sigmoid_gate.h"

namespace blockdraft::kernels {
namespace {

/// Grid: tokens.
__global__ void __launch_bounds__(kMaxQuantiseThreads) sigmoid_gate(SigmoidGate args) {
  begin_in_turn();
  const int64_t token = blockIdx.x;
  const int width = args.heads * args.head_size;
  const auto gated = [&](int column) {
    const Bf16* gates = args.gate + token * args.gate_token_stride + column / args.head_size * args.gate_head_stride;
    const Floats gate = load(gates + column % args.head_size);
    const Floats x = load(args.x + token * width + column);
    return to_bf16(each([&](int j) { return x[j] * fast_sigmoid(gate[j]); }));
  };
  if (args.out == nullptr) return quantise_row(args.quantised, width, gated);
  for (int column = threadIdx.x * kVectorSize; column < width; column += blockDim.x * kVectorSize) {
    store(args.out + token * width + column, gated(column));
  }
}

}  // namespace

void run(const SigmoidGate& arguments, Stream stream) {
  const int width = arguments.heads * arguments.head_size;
  launch_early(sigmoid_gate, arguments.tokens, quantise_row_threads(width),
               arguments.out != nullptr ? 0 : quantise_row_bytes(width), stream, arguments);
}

}  // namespace blockdraft::kernels
