// Times the arithmetic and the memory of a device.
#pragma once

#include <functional>

#include "base/device.h"

namespace blockdraft::doctor {

/// The calls of `enqueue` that the device finishes in a second, over at least `seconds` after one that warms up.
double calls_per_second(at::Device device, double seconds, const std::function<void()>& enqueue);

/// Of large GEMMs in the device's default precision.
double measure_flops(at::Device device);
/// Read and written together.
double measure_memory_bytes_per_second(at::Device device);

}  // namespace blockdraft::doctor
