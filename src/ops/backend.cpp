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

constexpr std::string_view kTwin = "plain ATen";
constexpr int kTimedRuns = 5;

std::shared_ptr<kernels::Tuner> make_tuner(const DeviceInfo& card, const BackendOptions& options) {
  if (!options.cache_folder || card.capability == 0) return std::make_shared<kernels::Tuner>();
  std::string name = concat(card.name, "-sm", card.multiprocessors, "-driver", card.driver, "-torch", TORCH_VERSION,
                            "-v", BLOCKDRAFT_VERSION, options.kernels == Kernels::kAuto ? "" : "-portable", ".json");
  std::ranges::replace_if(name, [](char letter) { return letter == ' ' || letter == '/'; }, '_');
  return std::make_shared<kernels::Tuner>(*options.cache_folder / "tuner" / name);
}

bool kernels_run_on(at::Device device) {
  if constexpr (kHasKernels) return device.is_cuda() != kernels::emulated();
  return false;
}

/// Each candidate's median time. They take turns, because a card's clock drifts under load by more than they differ.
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

Precision parse_precision(const std::string& name, at::Device device) {
  if (name.empty()) return device.is_cpu() ? Precision::kFp32 : Precision::kBf16;
  if (name == "fp32") return Precision::kFp32;
  if (name == "bf16") return Precision::kBf16;
  require(name == "fp8", "--precision must be fp32, bf16 or fp8, not \"", name, "\".");
  return Precision::kFp8;
}

std::string name_of(Precision precision) {
  if (precision == Precision::kFp32) return "fp32";
  return precision == Precision::kBf16 ? "bf16" : "fp8";
}

Kernels parse_kernels(const std::string& name) {
  if (name == "auto") return Kernels::kAuto;
  if (name == "portable") return Kernels::kPortable;
  require(name == "twins", "--kernels must be auto, portable or twins, not \"", name, "\".");
  return Kernels::kReference;
}

Backend::Backend(at::Device device, BackendOptions options, std::shared_ptr<kernels::Tuner> tuner)
    : device_(device),
      info_(describe(device)),
      options_(std::move(options)),
      tuner_(tuner ? std::move(tuner) : make_tuner(info_, options_)) {
  if (device.is_cpu() && kernels_run_on(device)) {  // the emulator stands for a small Hopper card
    info_.capability = 90;
    info_.multiprocessors = 3;
  }
  require(precision() != Precision::kFp8 || device.is_cpu() || info_.has_fp8(), "The ", info_.name,
          " cannot multiply in FP8, which needs compute capability 8.9 or later. Use --precision bf16.");
  if (device.is_cuda() && options_.kernels != Kernels::kReference) require_kernels_for(info_, built_architectures());
}

bool Backend::fuses(std::string_view op, bool supports) const {
  const bool available = kernels_run_on(device_) && dtype() == at::kBFloat16 && options_.kernels != Kernels::kReference;
  const std::scoped_lock lock(mutex_);
  if (!available || !supports) {
    paths_[std::string(op)] = available ? concat(kTwin, " (no kernel for this shape)") : kTwin;
    return false;
  }
  paths_.emplace(op, "fused");
  return true;
}

void Backend::note_path(std::string_view op, std::string_view path) const {
  const std::scoped_lock lock(mutex_);
  std::string& known = paths_[std::string(op)];
  if (!known.starts_with(kTwin)) known = path;
}

std::map<std::string, std::string, std::less<>> Backend::paths() const {
  const std::scoped_lock lock(mutex_);
  return paths_;
}

bool Backend::all_fused() const {
  return device_.is_cuda() &&
         std::ranges::none_of(paths(), [](const auto& op) { return op.second.starts_with(kTwin); });
}

int Backend::tune(const std::string& key, int candidates, const std::function<bool(int)>& run) const {
  std::vector<double> seconds;
  return tuner_->choose(key, candidates, [&](int candidate) {
    if (seconds.empty()) seconds = time_in_turns(current_stream(device_), candidates, run);
    return seconds[candidate];
  });
}

}  // namespace blockdraft::ops
