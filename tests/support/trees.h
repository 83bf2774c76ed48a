// Random trees and steps for the tests of decoding ops.
#pragma once

#include <numeric>

#include "base/random.h"
#include "ops/decode/step.h"

namespace blockdraft::testing {

/// Half of the nodes extend the one before, so that paths grow deep.
inline ops::Tree random_trees(int64_t sequences, int64_t width, at::Device device, uint64_t seed = 0) {
  Random random(seed, Purpose::kBenchmark);
  const at::Tensor depths = at::zeros({sequences, width}, at::kInt);
  const at::Tensor paths = at::full({sequences, width, ops::kPathLength}, -1, at::kInt);
  auto depth = depths.accessor<int32_t, 2>();
  auto path = paths.accessor<int32_t, 3>();
  for (int64_t i = 0; i < sequences; ++i) {
    path[i][0][0] = 0;
    for (int32_t node = 1; node < width; ++node) {
      int64_t parent = random.below(2) == 0 ? node - 1 : random.below(node);
      while (depth[i][parent] + 1 == ops::kPathLength) parent = random.below(node);
      depth[i][node] = depth[i][parent] + 1;
      std::copy_n(path[i][parent].data(), depth[i][node], path[i][node].data());
      path[i][node][depth[i][node]] = node;
    }
  }
  return {at::zeros_like(depths, device), depths.to(device), paths.to(device)};
}

/// Sequence i has the given length, and index S - i in a cache of S + 1 sequences. Each has `pages` pages, scattered.
inline ops::Places places_with(const std::vector<int32_t>& lengths, at::Device device, int64_t pages = 1) {
  std::vector<int32_t> table((lengths.size() + 1) * pages);
  std::iota(table.begin(), table.end(), 0);
  Random(0, Purpose::kBenchmark).shuffle(table);
  return {.sequences = at::arange(std::ssize(lengths), 0, -1, at::kInt).to(device),
          .lengths = at::tensor(lengths, at::kInt).to(device),
          .page_table = at::tensor(table).view({-1, pages}).to(device)};
}

/// The path to each tree's deepest node.
inline at::Tensor deepest_paths(const ops::Tree& tree) {
  return tree.paths.gather(1, tree.depths.argmax(1).view({-1, 1, 1}).expand({-1, 1, ops::kPathLength})).squeeze(1);
}

}  // namespace blockdraft::testing
