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

__global__ void __launch_bounds__(kThreads) gated_norm(GatedNorm args) {
  const int block = gridDim.x - 1 - blockIdx.x;  // the last tokens are the likeliest to be still in the L2 cache
  const int head = block * kHeadsPerBlock + threadIdx.x / kHeadLanes;  // counted over all tokens
  const int column = threadIdx.x % kHeadLanes * kVectorSize;
  const bool exists = head < args.tokens * args.heads;
  Bf16* own = args.x + static_cast<int64_t>(head) * kDeltaHeadSize + column;
  const Bf16* own_gate = args.z + head / args.heads * args.z_stride + head % args.heads * kDeltaHeadSize + column;
  const Packed result = gated(args, exists ? load_packed(own) : Packed{}, exists ? load_packed(own_gate) : Packed{});
  if (exists) store(own, result);
}

/// Grid: tokens.
__global__ void __launch_bounds__(kMaxQuantiseThreads) quantised_gated_norm(GatedNorm args) {
  const int64_t token = blockIdx.x;
  const int width = args.heads * kDeltaHeadSize;
  quantise_row(args.quantised, width, [&](int column) {
    return gated(args, load_packed(args.x + token * width + column),
                 load_packed(args.z + token * args.z_stride + column));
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
