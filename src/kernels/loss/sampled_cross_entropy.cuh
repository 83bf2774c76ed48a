// What the two kernels for SampledCrossEntropy share.
#pragma once

#include "kernels/common/activation.cuh"
#include "kernels/loss/candidates.cuh"
#include "kernels/loss/terms.cuh"

namespace blockdraft::kernels::over_logits {

/// Of a row whose largest logit is `peak`. A token's odds are exp(logit - peak), and `wrong` sums all but the label's.
class Softmax {
 public:
  __device__ Softmax(const Bf16* row, int label, float peak, float wrong)
      : label_(label),
        peak_(peak),
        wrong_(wrong),
        label_gap_(peak - __bfloat162float(row[label])),
        total_(wrong + expf(-label_gap_)),
        scale_(1 / total_) {}

  __device__ float loss() const { return logf(total_) + label_gap_; }

  __device__ float gradient(float logit, int token) const {
    return (token == label_ ? -wrong_ : fast_exp(logit - peak_)) * scale_;
  }

  /// The sum of the gradient's magnitudes over some tokens, from the odds of the wrong ones among them.
  __device__ float magnitude(float odds, bool with_label) const { return (odds + (with_label ? wrong_ : 0)) * scale_; }

 private:
  int label_;
  float peak_;
  float wrong_;
  float label_gap_;
  float total_;
  float scale_;
};

__device__ inline void write_unlabelled(const SampledCrossEntropy& a) {
  write_no_candidates(a.candidates);
  write_no_terms(a.terms);
  if (threadIdx.x == 0) a.loss[blockIdx.x] = a.best[blockIdx.x] = 0;
}

}  // namespace blockdraft::kernels::over_logits
