// Copies between devices, on a stream of the caller's choice.
#pragma once

#include <algorithm>
#include <vector>

#include <ATen/ops/empty.h>

#include "base/device.h"

namespace blockdraft {

/// Copies between contiguous tensors of one size and dtype, wherever they are. Unlike `copy_` it involves no other
/// stream. Between GPUs that lack peer access the driver goes through the host.
void copy_on(c10::Stream stream, const at::Tensor& to, const at::Tensor& from);

/// A copy of `values` on `device`. It is made on the current stream, and the host does not wait for that.
template <class T>
at::Tensor upload(const std::vector<T>& values, at::Device device) {
  const at::Tensor staged = at::empty({std::ssize(values)}, at::dtype<T>().pinned_memory(device.is_cuda()));
  std::ranges::copy(values, staged.data_ptr<T>());
  return staged.to(device, staged.scalar_type(), /*non_blocking=*/true);
}

/// An event that has just been recorded on `stream`.
Event record_event(c10::Stream stream);

/// Waits for every stream of the device.
void synchronize_device(at::Device device);

}  // namespace blockdraft
