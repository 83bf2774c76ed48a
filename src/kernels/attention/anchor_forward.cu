#include "kernels/attention/anchor_mask.cuh"
#include "kernels/attention/forward.cuh"

namespace blockdraft::kernels::attention {

template <class Products, int D>
using AnchorForward = Forward<AnchorMask, Products, D>;

}  // namespace blockdraft::kernels::attention

void blockdraft::kernels::run(const AnchorAttention& arguments, Stream stream) {
  using namespace attention;
  launch_tiles<AnchorForward, 64, 128>(arguments, QueryTile<AnchorMask>::thread_blocks(arguments), arguments, stream);
}
