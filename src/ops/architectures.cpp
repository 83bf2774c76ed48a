#include "ops/architectures.h"

#include <algorithm>
#include <string>

#include "base/error.h"

namespace blockdraft::ops {
namespace {

constexpr int kOldestArchitecture = 80;

}  // namespace

std::vector<int> built_architectures() { return {BLOCKDRAFT_ARCHITECTURES}; }

void require_kernels_for(const DeviceInfo& card, const std::vector<int>& architectures) {
  require(card.capability >= kOldestArchitecture, card.name, " is sm_", card.capability,
          ", and the kernels need sm_80 (A100, RTX 30) or newer. Use another card, or --device cpu.");
  // Machine code also runs on the later cards of its own generation.
  const auto runs = [&](int built) { return built / 10 == card.capability / 10 && built <= card.capability; };
  std::string names;
  for (const int built : architectures) names += concat(names.empty() ? "" : ", ", "sm_", built);
  require(std::ranges::any_of(architectures, runs), card.name, " is sm_", card.capability,
          ", but this build has kernels only for ", names,
          ". Install blockdraft again with CUDAARCHS=", card.capability, " set.");
}

}  // namespace blockdraft::ops
