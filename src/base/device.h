// Devices, streams and events. On the CPU work is done when its call returns, so streams and events do nothing there,
// and the same pipeline code runs anywhere.
#pragma once

#include <memory>
#include <string>

#include <ATen/core/Tensor.h>
#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>

namespace blockdraft {

/// GPUs that this build can use.
int gpu_count();

/// "cpu", "cuda", "cuda:N", or "" for the first GPU if there is one.
at::Device parse_device(const std::string& name);

struct DeviceInfo {
  std::string name;
  int capability = 0;  // 90 for sm_90, 0 for the CPU
  int multiprocessors = 0;
  int driver = 0;
  int64_t free_bytes = 0;
  bool has_bf16 = true;  // instructions for its GEMMs

  bool has_fp8() const { return capability >= 89; }
};
DeviceInfo describe(at::Device device);

/// What this process's allocator holds on a GPU. The CPU has only a peak: the process's, since it started.
struct MemoryUse {
  int64_t reserved = 0;
  int64_t peak_reserved = 0;
};
MemoryUse memory_use(at::Device device);
void release_cached_memory(at::Device device);
void reset_peak_memory(at::Device device);

bool has_peer_access(at::Device from, at::Device to);

/// A host tensor that `device` can copy to and from asynchronously.
at::Tensor host_buffer(at::IntArrayRef shape, at::ScalarType dtype, at::Device device);

/// A stream that nothing else uses. Make it current with c10::StreamGuard.
c10::Stream new_stream(at::Device device);
c10::Stream current_stream(at::Device device);
void synchronize(c10::Stream stream);

/// A point in a stream. Waiting for one that was never recorded returns at once.
class Event {
 public:
  void record(c10::Stream stream);
  /// Later work on `stream` waits for the event; the host does not.
  void block(c10::Stream stream) const;
  void synchronize() const;
  bool has_passed() const;
  /// Both events must have been recorded on one device, and have passed.
  double seconds_until(const Event& later) const;

 private:
  std::shared_ptr<c10::Event> event_;
  double host_seconds_ = 0;
};

/// A monotonic clock.
double now_seconds();

}  // namespace blockdraft
