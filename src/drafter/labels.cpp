#include "drafter/labels.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>

namespace blockdraft {

Tensor up_to_first_gap(const Tensor& labels) { return labels.where((labels >= 0).cumprod(1) > 0, -1); }

Tensor target_labels(const Tensor& labels, const Tensor& anchors, const Tensor& choices) {
  const Tensor before =
      (anchors.unsqueeze(1) + at::arange(labels.size(1), anchors.options())).clamp_max(choices.size(0) - 1);
  const Tensor chosen = choices.index_select(0, before.flatten()).view_as(labels);
  const Tensor departs = (chosen != labels).to(at::kInt);
  const Tensor earlier_departures = departs.cumsum(1) - departs;
  return chosen.where((earlier_departures == 0) & (labels >= 0), -1);
}

}  // namespace blockdraft
