#include "train/optim/muon_work.h"

#include <algorithm>
#include <map>

#include "base/arithmetic.h"
#include "ops/optim/orthogonalise.h"

namespace blockdraft {
namespace {

using at::Tensor;

/// A batch's scratch may have as many elements as all the matrices together, or this many if that is more.
constexpr int64_t kLeastScratchBudget = 64 << 20;

double flops_of(const Tensor& matrix) { return ops::orthogonalise_flops(matrix.size(0), matrix.size(1)); }
int64_t scratch_of(const Tensor& matrix) { return ops::orthogonalise_scratch_elements(matrix.size(0), matrix.size(1)); }

/// For each shape, the size that cuts its matrices evenly into the fewest batches that fit the budget.
std::map<std::vector<int64_t>, int64_t> batch_sizes(const std::vector<Tensor>& matrices) {
  int64_t elements = 0;
  std::map<std::vector<int64_t>, int64_t> sizes;
  for (const Tensor& matrix : matrices) {
    elements += matrix.numel();
    ++sizes[matrix.sizes().vec()];
  }
  const int64_t budget = std::max(elements, kLeastScratchBudget);
  for (auto& [shape, size] : sizes) {
    const int64_t fitting = budget / ops::orthogonalise_scratch_elements(shape[0], shape[1]);
    size = ceil_div(size, ceil_div(size, std::clamp<int64_t>(fitting, 1, ops::kMaxOrthogonalised)));
  }
  return sizes;
}

}  // namespace

std::vector<MuonWork> divide_muon_work(std::vector<Tensor> matrices, int64_t workers) {
  const auto sizes = batch_sizes(matrices);
  // The costliest first, with those of one shape together, each to the worker that has least so far.
  std::ranges::stable_sort(matrices, std::greater{},
                           [](const Tensor& matrix) { return std::pair(flops_of(matrix), matrix.sizes().vec()); });
  std::vector<MuonWork> work(workers);
  for (const Tensor& matrix : matrices) {
    MuonWork& owner = *std::ranges::min_element(work, {}, &MuonWork::flops);
    if (owner.batches.empty() || owner.batches.back().front().sizes() != matrix.sizes() ||
        std::ssize(owner.batches.back()) == sizes.at(matrix.sizes().vec())) {
      owner.batches.emplace_back();
    }
    owner.batches.back().push_back(matrix);
    owner.flops += flops_of(matrix);
    owner.scratch_elements = std::max(owner.scratch_elements, std::ssize(owner.batches.back()) * scratch_of(matrix));
  }
  return work;
}

}  // namespace blockdraft
