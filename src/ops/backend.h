// Where and how ops run. Every op takes a Backend first, and asks it whether to use its kernel or its plain ATen twin.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>

#include <ATen/core/Tensor.h>

#include "base/device.h"
#include "kernels/tuner.h"

namespace blockdraft::ops {

using at::Tensor;

enum class Precision { kFp32, kBf16, kFp8 };

enum class Kernels {
  kAuto,      // the fastest for the card
  kPortable,  // only those that every supported card runs
  kReference,     // plain ATen
};

/// "" means bf16 on a GPU and fp32 on the CPU.
Precision parse_precision(const std::string& name, at::Device device);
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
  /// Records a path that says more than "fused", such as the library that `op` called.
  void note_path(std::string_view op, std::string_view path) const;
  /// The path of each op that has run.
  std::map<std::string, std::string, std::less<>> paths() const;
  /// Whether this is a GPU on which no op has taken its twin. Twins may wait for the device, which a graph cannot.
  bool all_fused() const;

  /// The fastest of `candidates` ways to do the same work. `run` enqueues one, and returns false if it cannot.
  /// It is called several times when a key is new, so it must not accumulate into real results.
  int tune(const std::string& key, int candidates, const std::function<bool(int)>& run) const;
  const std::shared_ptr<kernels::Tuner>& tuner() const { return tuner_; }

 private:
  at::Device device_;
  DeviceInfo info_;
  BackendOptions options_;
  std::shared_ptr<kernels::Tuner> tuner_;
  mutable std::mutex mutex_;
  mutable std::map<std::string, std::string, std::less<>> paths_;
};

using SharedBackend = std::shared_ptr<const Backend>;

}  // namespace blockdraft::ops
