// The last kernel of the delta rule: RMSNorm over each head, gated by silu(z).
#include "kernels/common/activation.cuh"
#include "kernels/common/reduce.cuh"
#include "kernels/common/vector.cuh"
#include "kernels/recurrent/gated_delta.h"

namespace blockdraft::kernels {
namespace {

constexpr int kThreads = 256;
constexpr int kHeadLanes = kDeltaHeadSize / kVectorSize;
constexpr int kHeadsPerBlock = kThreads / kHeadLanes;

__global__ void __launch_bounds__(kThreads) gated_norm(GatedNorm args) {
  const int block = gridDim.x - 1 - blockIdx.x;  // the last tokens are the likeliest to be still in the L2 cache
  const int head = block * kHeadsPerBlock + threadIdx.x / kHeadLanes;  // counted over all tokens
  const int column = threadIdx.x % kHeadLanes * kVectorSize;
  const bool exists = head < args.tokens * args.heads;
  Bf16* own = args.x + static_cast<int64_t>(head) * kDeltaHeadSize + column;
  const Bf16* own_gate = args.z + head / args.heads * args.z_stride + head % args.heads * kDeltaHeadSize + column;

  const Floats x = to_floats(exists ? load_packed(own) : Packed{});
  const Floats z = to_floats(exists ? load_packed(own_gate) : Packed{});
  const Floats gain = load(args.gain + column);
  const float scale = rsqrtf(reduce_lanes(dot(x, x), Sum{}, kHeadLanes) / kDeltaHeadSize + args.eps);
  if (exists) store(own, each([&](int j) { return x[j] * scale * gain[j] * fast_silu(z[j]); }));
}

}  // namespace

void run(const GatedNorm& arguments, Stream stream) {
  const int blocks = (arguments.tokens * arguments.heads + kHeadsPerBlock - 1) / kHeadsPerBlock;
  launch(gated_norm, blocks, kThreads, 0, stream, arguments);
}

}  // namespace blockdraft::kernels
