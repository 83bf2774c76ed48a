// The last kernel of the delta rule: RMSNorm over each head, gated by silu(z).
#include "kernels/common/activation.cuh"
#include "kernels/gemm/quantise.cuh"
#include "kernels/recurrent/gated_delta.h"

namespace blockdraft::kernels {
namespace {

constexpr int kThreads = 256;
constexpr int kHeadLanes = kDeltaHeadSize / kVectorSize;
constexpr int kHeadsPerBlock = kThreads / kHeadLanes;

/// Whole warps call this, with the vectors of a head in neighbouring lanes.
__device__ Packed gated(const GatedNorm& args, Packed own, Packed own_gate) {
  const Floats x = to_floats(own);
  const Floats z = to_floats(own_gate);
  const Floats gain = load(args.gain + threadIdx.x % kHeadLanes * kVectorSize);
  const float scale = rsqrtf(reduce_lanes(dot(x, x), Sum{}, kHeadLanes) / kDeltaHeadSize + args.eps);
  return to_bf16(each([&](int j) { return x[j] * scale * gain[j] * fast_silu(z[j]); }));
}

/// Null for zeros.
__device__ const Bf16* input_of(const GatedNorm& args, int token) {
  const int64_t row = args.picked != nullptr ? args.picked[token] : token;
  return row < 0 ? nullptr : args.x + row * args.heads * kDeltaHeadSize;
}

__device__ Packed load_gate(const GatedNorm& args, int token, int column) {
  return load_packed(args.z + token * args.z_stride + column);
}

__global__ void __launch_bounds__(kThreads) gated_norm(GatedNorm args) {
  const int block = gridDim.x - 1 - blockIdx.x;  // the last tokens are the likeliest to be still in the L2 cache
  const int head = block * kHeadsPerBlock + threadIdx.x / kHeadLanes;  // counted over all tokens
  const int token = head / args.heads;
  const int column = head % args.heads * kDeltaHeadSize + threadIdx.x % kHeadLanes * kVectorSize;
  const bool exists = token < args.tokens;
  const Packed gate = exists ? load_gate(args, token, column) : Packed{};
  const Bf16* input = exists ? input_of(args, token) : nullptr;
  const Packed result = gated(args, input != nullptr ? load_packed(input + column) : Packed{}, gate);
  if (exists) store(args.out + int64_t{token} * args.heads * kDeltaHeadSize + column, result);
}

/// Grid: tokens.
__global__ void __launch_bounds__(kMaxQuantiseThreads) quantised_gated_norm(GatedNorm args) {
  const Bf16* input = input_of(args, blockIdx.x);
  quantise_row(args.quantised, args.heads * kDeltaHeadSize, [&](int column) {
    return gated(args, input != nullptr ? load_packed(input + column) : Packed{}, load_gate(args, blockIdx.x, column));
  });
}

}  // namespace

void run(const GatedNorm& arguments, Stream stream) {
  if (arguments.quantised.values != nullptr) {
    const int width = arguments.heads * kDeltaHeadSize;
    return launch(quantised_gated_norm, arguments.tokens, quantise_row_threads(width), quantise_row_bytes(width),
                  stream, arguments);
  }
  const int blocks = (arguments.tokens * arguments.heads + kHeadsPerBlock - 1) / kHeadsPerBlock;
  launch(gated_norm, blocks, kThreads, 0, stream, arguments);
}

}  // namespace blockdraft::kernels
