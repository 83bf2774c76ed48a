#include "ops/backend.h"

#include <algorithm>
#include <limits>

#include <torch/headeronly/version.h>

#include "base/error.h"
#include "kernels/common/types.h"
#include "ops/architectures.h"
#include "ops/launch.h"

namespace blockdraft::ops {
namespace {

constexpr int kTimedRuns = 5;

bool is_reference(OpPath path) { return path == OpPath::kReference || path == OpPath::kReferenceForShape; }

/// Scripts read these in a run's summary, so they cannot change.
std::string path_name(OpPath path) {
  switch (path) {
    case OpPath::kFused:
      return "fused";
    case OpPath::kCublasLt:
      return "cuBLASLt";
    case OpPath::kFlashAttention:
      return "flash attention";
    case OpPath::kReferenceForShape:
      return "plain ATen (no kernel for this shape)";
    case OpPath::kReference:
      break;
  }
  return "plain ATen";
}

std::shared_ptr<kernels::Tuner> make_tuner(const DeviceInfo& gpu, const BackendOptions& options) {
  if (!options.cache_folder || gpu.capability == 0) return std::make_shared<kernels::Tuner>();
  std::string name = concat(gpu.name, "-sm", gpu.multiprocessors, "-driver", gpu.driver, "-torch", TORCH_VERSION, "-v",
                            BLOCKDRAFT_VERSION, options.kernels == Kernels::kAuto ? "" : "-portable", ".json");
  std::ranges::replace_if(name, [](char letter) { return letter == ' ' || letter == '/'; }, '_');
  return std::make_shared<kernels::Tuner>(*options.cache_folder / "tuner" / name);
}

bool kernels_run_on(at::Device device) {
  if constexpr (kHasKernels) return device.is_cuda() != kernels::emulated();
  return false;
}

/// Each candidate's median time. Their runs are interleaved, because a GPU's clock drifts under load by more than the
/// candidates differ.
std::vector<double> time_in_turns(c10::Stream stream, int candidates, const std::function<bool(int)>& run) {
  std::vector<int> runnable;
  for (int candidate = 0; candidate < candidates; ++candidate) {
    if (run(candidate)) runnable.push_back(candidate);
  }
  std::vector<Event> marks(kTimedRuns * runnable.size() + 1);
  marks.front().record(stream);
  for (size_t turn = 1; turn < marks.size(); ++turn) {
    run(runnable[(turn - 1) % runnable.size()]);
    marks[turn].record(stream);
  }
  marks.back().synchronize();
  std::vector<double> medians(candidates, std::numeric_limits<double>::infinity());
  for (size_t place = 0; place < runnable.size(); ++place) {
    std::vector<double> times;
    for (size_t turn = place; turn + 1 < marks.size(); turn += runnable.size()) {
      times.push_back(marks[turn].seconds_until(marks[turn + 1]));
    }
    std::ranges::sort(times);
    medians[runnable[place]] = times[times.size() / 2];
  }
  return medians;
}

}  // namespace

Precision parse_precision(const std::string& name, at::Device device, const std::string& flag) {
  if (name.empty()) return device.is_cpu() ? Precision::kFp32 : Precision::kBf16;
  if (name == "fp32") return Precision::kFp32;
  if (name == "bf16") return Precision::kBf16;
  require(name == "fp8", flag, " must be fp32, bf16 or fp8, not \"", name, "\".");
  return Precision::kFp8;
}

std::string name_of(Precision precision) {
  if (precision == Precision::kFp32) return "fp32";
  return precision == Precision::kBf16 ? "bf16" : "fp8";
}

Kernels parse_kernels(const std::string& name) {
  if (name == "auto") return Kernels::kAuto;
  if (name == "portable") return Kernels::kPortable;
  require(name == "reference" || name == "twins", "--kernels must be auto, portable or reference, not \"", name, "\".");
  return Kernels::kReference;
}

Backend::Backend(at::Device device, BackendOptions options, std::shared_ptr<kernels::Tuner> tuner)
    : device_(device),
      info_(describe(device)),
      options_(std::move(options)),
      tuner_(tuner ? std::move(tuner) : make_tuner(info_, options_)) {
  if (device.is_cpu() && kernels_run_on(device)) {  // the emulator stands for a small Hopper GPU
    info_.capability = 90;
    info_.multiprocessors = 3;
  }
  require(precision() != Precision::kFp8 || device.is_cpu() || info_.has_fp8(), "The ", info_.name,
          " cannot multiply in FP8, which needs compute capability 8.9 or later. Use --precision bf16.");
  if (device.is_cpu() || options_.kernels == Kernels::kReference) return;
  require_kernels_for(info_, built_architectures());
  if (precision() == Precision::kFp8) require_fp8_kernels_for(info_, built_architectures());
}

bool Backend::fuses(std::string_view op, bool supports) const {
  const bool available = kernels_run_on(device_) && dtype() == at::kBFloat16 && options_.kernels != Kernels::kReference;
  const std::scoped_lock lock(mutex_);
  if (!available || !supports) {
    paths_[std::string(op)] = available ? OpPath::kReferenceForShape : OpPath::kReference;
    ++reference_calls_[std::this_thread::get_id()];
    return false;
  }
  paths_.emplace(op, OpPath::kFused);
  return true;
}

void Backend::note_path(std::string_view op, OpPath path) const {
  const std::scoped_lock lock(mutex_);
  OpPath& known = paths_[std::string(op)];
  if (!is_reference(known)) known = path;
}

std::map<std::string, std::string, std::less<>> Backend::paths() const {
  const std::scoped_lock lock(mutex_);
  std::map<std::string, std::string, std::less<>> names;
  for (const auto& [op, path] : paths_) names.emplace(op, path_name(path));
  return names;
}

bool Backend::all_fused() const {
  const std::scoped_lock lock(mutex_);
  return device_.is_cuda() && std::ranges::none_of(paths_, [](const auto& op) { return is_reference(op.second); });
}

bool Backend::runs_fused(const std::function<void()>& work) const {
  const int64_t before = reference_calls_of_this_thread();
  work();
  return reference_calls_of_this_thread() == before;
}

bool Backend::runs_capturable(const std::function<void()>& work) const { return runs_fused(work) && device_.is_cuda(); }

int64_t Backend::reference_calls_of_this_thread() const {
  const std::scoped_lock lock(mutex_);
  return reference_calls_[std::this_thread::get_id()];
}

int Backend::tune(const std::string& key, int candidates, const std::function<bool(int)>& run) const {
  std::vector<double> seconds;
  return tuner_->choose(key, candidates, [&](int candidate) {
    if (seconds.empty()) seconds = time_in_turns(current_stream(device_), candidates, run);
    return seconds[candidate];
  });
}

}  // namespace blockdraft::ops
