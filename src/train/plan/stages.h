// What the stages of a cut target take in training, and the layers that each should have.
#pragma once

#include "train/plan/estimates.h"

namespace blockdraft {

/// For one stage of a cut target in a plan, whichever layers it gets.
class StageEstimate {
 public:
  StageEstimate(const PlanInputs& inputs, const Plan& plan, const CutTarget& target, int64_t stage);

  /// With all the target's workers in training, and all its groups of sequences while it writes replies.
  DeviceBytes bytes(LayerRange layers) const;
  /// For one micro-batch.
  double seconds(LayerRange layers) const;
  /// To receive what the stage before hands on.
  double transfer_seconds() const { return transfer_seconds_; }

 private:
  /// Training runs no layer after the last that a drafter reads.
  LayerRange trained(LayerRange layers) const { return {std::min(layers.first, depth_), std::min(layers.end, depth_)}; }

  const Card& card_;
  ops::Precision precision_;
  const LayerCosts& costs_;
  int64_t depth_;
  int64_t workers_;
  int64_t reply_groups_;
  int64_t worker_bytes_;        // besides its activations and the keys of a long row
  int64_t long_row_;            // tokens
  int64_t long_row_bytes_ = 0;  // besides its keys
  double transfer_seconds_;
};

/// Gives the stages of the plan's cut targets their layers: so that all fit, and then so that the slowest is fastest.
/// The plan's devices, workers, precisions and chunk sizes are set.
void assign_layers(const PlanInputs& inputs, Plan& plan);

}  // namespace blockdraft
