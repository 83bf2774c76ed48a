// What the drafter is trained to minimise.
#pragma once

#include "drafter/drafter.h"
#include "ops/head.h"

namespace blockdraft {

/// Sums over the slots that have a label, kept in an fp32 vector on the device.
enum Total : int64_t { kWeightedLoss, kWeight, kCorrect, kLabels, kTotalCount };

/// The paper's decay for blocks of 8, 10 and 16, interpolated, and in proportion to the block beyond them.
double default_gamma(int64_t block_size);

/// Cross-entropy in which slot k has the weight exp(-(k - 1) / gamma).
class Objective {
 public:
  /// A gamma of 0 weights all slots alike.
  Objective(const Drafter& drafter, double gamma, int64_t head_rows);

  /// Adds to `totals`, and returns the gradient of the weighted loss, which is not yet divided by the weight.
  /// hidden is [blocks * block_size, H]; labels are [blocks, block_size - 1] int32, and negative where there is none.
  Tensor score(const Tensor& hidden, const Tensor& labels, const Tensor& totals) const;

 private:
  const Drafter& drafter_;
  ops::Head head_;
  Tensor decay_;  // [block_size - 1]
  int64_t head_rows_;
};

}  // namespace blockdraft
