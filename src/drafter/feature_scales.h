// The channels of a target's residual stream differ in size by orders of magnitude, from layer to layer and within one.
// An optimizer moves all columns of `fc` equally fast, so the large channels would drown the rest. Training therefore
// sees scaled features, and holds an `fc` that suits those. Export folds the scales into it, so nothing changes for
// an engine. They are powers of two, which makes both steps exact in any precision.
#pragma once

#include "drafter/weights.h"

namespace blockdraft {

class FeatureScales {
 public:
  /// With no exponents nothing is scaled.
  explicit FeatureScales(std::vector<int> exponents = {}) : exponents_(std::move(exponents)) {}
  /// Those that bring every channel near the typical size, from mean_squares [taps * H] on the host.
  static FeatureScales equalising(const Tensor& mean_squares);

  /// Channel i is multiplied by 2 to the power of exponent i. A run's record stores these.
  const std::vector<int>& exponents() const { return exponents_; }
  /// [width]: the scales, and then ones for any columns after the taps.
  Tensor multipliers(int64_t width, at::TensorOptions options) const;

  /// Convert `fc` in place, between the one that training holds and the one that reads features as they are.
  void fold_into(const DrafterConfig& config, const Buckets& weights) const;
  void unfold_from(const DrafterConfig& config, const Buckets& weights) const;

 private:
  std::vector<int> exponents_;
};

}  // namespace blockdraft
