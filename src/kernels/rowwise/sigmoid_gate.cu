// Gated attention's output gate, x * sigmoid(gate).
#include "kernels/common/launch.cuh"
#include "kernels/rowwise/sigmoid_gate.h"

namespace blockdraft::kernels {
namespace {

constexpr int kThreads = 256;

struct alignas(16) Eight {
  Bf16 values[8];
};

__global__ void sigmoid_gate(SigmoidGate args) {
  const int64_t token = blockIdx.x;
  const int width = args.heads * args.head_size;
  for (int column = threadIdx.x * 8; column < width; column += kThreads * 8) {
    const Bf16* gates = args.gate + token * args.gate_token_stride + column / args.head_size * args.gate_head_stride;
    const Eight gate = *reinterpret_cast<const Eight*>(gates + column % args.head_size);
    Eight x = *reinterpret_cast<const Eight*>(args.x + token * width + column);
    for (int i = 0; i < 8; ++i) {
      x.values[i] = __float2bfloat16(__bfloat162float(x.values[i]) / (1 + __expf(-__bfloat162float(gate.values[i]))));
    }
    *reinterpret_cast<Eight*>(args.out + token * width + column) = x;
  }
}

}  // namespace

void run(const SigmoidGate& arguments, Stream stream) {
  launch(sigmoid_gate, dim3(arguments.tokens), kThreads, 0, stream, arguments);
}

}  // namespace blockdraft::kernels
