#include "ops/architectures.h"

#include <algorithm>
#include <string>

#include "base/error.h"

namespace blockdraft::ops {
namespace {

constexpr int kOldestArchitecture = 80;

}  // namespace

std::vector<int> built_architectures() { return {BLOCKDRAFT_ARCHITECTURES}; }

void require_kernels_for(const DeviceInfo& gpu, const std::vector<int>& architectures) {
  require(gpu.capability >= kOldestArchitecture, gpu.name, " is sm_", gpu.capability,
          ", and the kernels need sm_80 (A100, RTX 30) or newer. Use another GPU, or --device cpu.");
  // Machine code also runs on the later GPUs of its own generation.
  const auto runs = [&](int built) { return built / 10 == gpu.capability / 10 && built <= gpu.capability; };
  std::string names;
  for (const int built : architectures) names += concat(names.empty() ? "" : ", ", "sm_", built);
  require(std::ranges::any_of(architectures, runs), gpu.name, " is sm_", gpu.capability,
          ", but this build has kernels only for ", names, ". Install blockdraft again with CUDAARCHS=", gpu.capability,
          " set.");
}

void require_fp8_kernels_for(const DeviceInfo& gpu, const std::vector<int>& architectures) {
  require(gpu.capability != 89 || std::ranges::count(architectures, 89) > 0, gpu.name,
          " is sm_89, but this build's kernels are for an earlier GPU, which has no FP8. Install blockdraft again with "
          "CUDAARCHS=89 set.");
}

}  // namespace blockdraft::ops
