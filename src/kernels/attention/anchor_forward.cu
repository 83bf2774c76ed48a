// The drafter's attention: the forward kernel, instantiated with the anchor mask.
#include "kernels/attention/anchor_mask.cuh"
#include "kernels/attention/forward.cuh"

void blockdraft::kernels::run(const AnchorAttention& arguments, Stream stream) {
  attention::launch_forward<attention::AnchorMask, 64, 128>(arguments, stream);
}
