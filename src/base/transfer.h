// Copies between devices, on a stream of the caller's choice.
#pragma once

#include "base/device.h"

namespace blockdraft {

/// Copies between contiguous tensors of one size and dtype, wherever they are. Unlike `copy_` it involves no other
/// stream. Between GPUs that lack peer access the driver goes through the host.
void copy_on(c10::Stream stream, const at::Tensor& to, const at::Tensor& from);

/// An event that has just been recorded on `stream`.
Event record_event(c10::Stream stream);

/// Waits for every stream of the device.
void synchronize_device(at::Device device);

}  // namespace blockdraft
