// Changes to the labels that a micro-batch came with. All run on the device, and never wait for it.
#pragma once

#include <ATen/core/Tensor.h>

namespace blockdraft {

using at::Tensor;

/// Drops each block's labels after its first missing one. labels are [blocks, drafts] int32, negative where missing.
Tensor up_to_first_gap(const Tensor& labels);

/// What the target would have written in each slot, for as long as the data before that slot is what it would have
/// written too. So a block ends at the first token where the data departs from the target, with the target's token
/// there. choices [tokens] int32 are the target's likeliest token after each, and anchors [blocks] index them.
Tensor target_labels(const Tensor& labels, const Tensor& anchors, const Tensor& choices);

}  // namespace blockdraft
