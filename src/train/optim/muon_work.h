// Which worker orthogonalises which matrices, and in what batches.
#pragma once

#include <vector>

#include <ATen/core/Tensor.h>

namespace blockdraft {

/// One worker's share of a step.
struct MuonWork {
  std::vector<std::vector<at::Tensor>> batches;  // each of one shape
  double flops = 0;
  int64_t scratch_elements = 0;  // for the largest batch
};

/// Gives each matrix to one worker, balancing their FLOPs. Only the shapes and their order matter, so all workers
/// arrive at the same division. More workers never need more scratch than one does.
std::vector<MuonWork> divide_muon_work(std::vector<at::Tensor> matrices, int64_t workers);

}  // namespace blockdraft
