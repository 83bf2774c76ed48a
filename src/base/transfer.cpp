#include "base/transfer.h"

#include <c10/core/impl/VirtualGuardImpl.h>
#ifdef BLOCKDRAFT_CUDA
#include <ATen/cuda/PeerToPeerAccess.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAGuard.h>
#endif

namespace blockdraft {

void copy_on([[maybe_unused]] c10::Stream stream, const at::Tensor& to, const at::Tensor& from) {
  TORCH_CHECK(to.is_contiguous() && from.is_contiguous() && to.sizes() == from.sizes() && to.dtype() == from.dtype(),
              "A copy needs contiguous tensors of one shape and dtype");
#ifdef BLOCKDRAFT_CUDA
  if (stream.device().is_cuda()) {
    const c10::cuda::CUDAGuard guard(stream.device());
    if (to.is_cuda() && from.is_cuda() && to.device() != from.device()) {
      // This turns peer access on where it exists, both ways, as the stream may be either device's. Without it, only
      // the allocator knows how to copy its memory.
      const bool direct = at::cuda::get_p2p_access(from.get_device(), to.get_device()) &&
                          at::cuda::get_p2p_access(to.get_device(), from.get_device());
      C10_CUDA_CHECK(c10::cuda::CUDACachingAllocator::memcpyAsync(to.data_ptr(), to.get_device(), from.data_ptr(),
                                                                  from.get_device(), to.nbytes(),
                                                                  c10::cuda::CUDAStream(stream), direct));
      return;
    }
    C10_CUDA_CHECK(
        cudaMemcpyAsync(to.data_ptr(), from.data_ptr(), to.nbytes(), cudaMemcpyDefault, c10::cuda::CUDAStream(stream)));
    return;
  }
#endif
  to.copy_(from);
}

Event record_event(c10::Stream stream) {
  Event event;
  event.record(stream);
  return event;
}

void synchronize_device(at::Device device) {
  if (!device.is_cpu()) c10::impl::VirtualGuardImpl(device.type()).synchronizeDevice(device.index());
}

}  // namespace blockdraft
