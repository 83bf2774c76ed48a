// Where and how ops run. Every op takes a Backend first, and asks it whether to use its CUDA kernel or its reference
// implementation, which is written in plain ATen and also serves as the CPU path and the tests' oracle.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>
#include <thread>

#include <ATen/core/Tensor.h>

#include "base/device.h"
#include "kernels/tuner.h"

namespace blockdraft::ops {

using at::Tensor;

enum class Precision { kFp32, kBf16, kFp8 };

enum class Kernels {
  kAuto,                // the fastest for the GPU
  kPortable,            // only those that every supported GPU runs
  kReference,           // the reference implementations
  kTwins = kReference,  // its earlier name
};

/// The implementation that an op took.
enum class OpPath {
  kFused,  // our own kernel
  kCublasLt,
  kFlashAttention,     // LibTorch's
  kReference,          // the device, the precision or the options rule out kernels
  kReferenceForShape,  // kernels are available, but none takes the call's shapes
};

/// "" means bf16 on a GPU and fp32 on the CPU. The error for an unknown name cites `flag`.
Precision parse_precision(const std::string& name, at::Device device, const std::string& flag = "--precision");
std::string name_of(Precision precision);
/// The dtype of activations, and of weights that are not quantised.
inline at::ScalarType dtype_of(Precision precision) {
  return precision == Precision::kFp32 ? at::kFloat : at::kBFloat16;
}
inline int64_t element_bytes(Precision precision) { return static_cast<int64_t>(at::elementSize(dtype_of(precision))); }
Kernels parse_kernels(const std::string& name);

struct BackendOptions {
  Precision precision = Precision::kFp32;
  Kernels kernels = Kernels::kAuto;
  std::optional<Path> cache_folder;  // of the tuner
};

/// One per device. Any thread may use it; ops run on the calling thread's current stream.
class Backend {
 public:
  /// Devices of one kind may share a `tuner`.
  Backend(at::Device device, BackendOptions options, std::shared_ptr<kernels::Tuner> tuner = {});

  at::Device device() const { return device_; }
  const DeviceInfo& info() const { return info_; }
  Precision precision() const { return options_.precision; }
  at::ScalarType dtype() const { return dtype_of(precision()); }
  at::TensorOptions tensor_options() const { return at::device(device_).dtype(dtype()); }
  bool may_use_hopper() const { return options_.kernels == Kernels::kAuto && info_.capability == 90; }

  /// Whether `op` takes its kernel, given whether the kernel `supports` the call's shapes. The answer is recorded.
  bool fuses(std::string_view op, bool supports = true) const;
  /// Records the library that `op` called, after `fuses` has said yes.
  void note_path(std::string_view op, OpPath path) const;
  /// The path of each op that has run, in words. An op that has ever taken its reference is reported so.
  std::map<std::string, std::string, std::less<>> paths() const;
  /// Whether this is a GPU on which no op, on any thread, has taken its reference implementation.
  bool all_fused() const;

  /// Runs `work`, and says whether no op that the calling thread ran within it took its reference implementation.
  bool runs_fused(const std::function<void()>& work) const;
  /// Runs `work`, and says whether it can be captured in a CUDA graph: this is a GPU, and `runs_fused` holds.
  /// A reference implementation may wait for the device, which is an error during capture.
  bool runs_capturable(const std::function<void()>& work) const;

  /// The fastest of `candidates` algorithms for the same work. `run` enqueues one, and returns false if it cannot.
  /// It is called several times when a key is new, so it must not accumulate into real results.
  int tune(const std::string& key, int candidates, const std::function<bool(int)>& run) const;
  const std::shared_ptr<kernels::Tuner>& tuner() const { return tuner_; }

 private:
  int64_t reference_calls_of_this_thread() const;

  at::Device device_;
  DeviceInfo info_;
  BackendOptions options_;
  std::shared_ptr<kernels::Tuner> tuner_;
  mutable std::mutex mutex_;  // guards the two maps
  mutable std::map<std::string, OpPath, std::less<>> paths_;
  mutable std::map<std::thread::id, int64_t> reference_calls_;
};

using SharedBackend = std::shared_ptr<const Backend>;

}  // namespace blockdraft::ops
