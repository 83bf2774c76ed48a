// Gated DeltaNet on rows that continue earlier text.
#pragma once

#include "ops/recurrent/gated_delta.h"

namespace blockdraft::ops {

/// The rows laid out again, each padded at its front to whole chunks of the delta rule. Padding neither decays a state
/// nor adds to it, and its last tokens hold what the convolution reaches back to. All layers of a pass share this.
struct ResumedRows {
  /// Row i has `lengths[i]` tokens, at least one, and continues sequence `sequences[i]`. The given tokens
  /// are `before` others, those of the rows, and `after` others. The others' results are zeros.
  ResumedRows(const std::vector<int64_t>& lengths, const std::vector<int32_t>& sequences, int64_t conv_taps,
              at::Device device, int64_t before = 0, int64_t after = 0);

  Packing packing;
  Tensor sequences;   // [rows] int32
  Tensor sources;     // [padded tokens]: the given token that each is a copy of
  Tensor is_padding;  // [padded tokens, 1] bool
  // Indices of padded tokens.
  Tensor given;    // [tokens], with -1 for those that are in no row
  Tensor history;  // [rows * (conv_taps - 1)]: those just before each row's own
  Tensor last;     // the same for the end of each row
};

/// As `gated_delta`, from each sequence's entries of `states` and `recent`, which it advances. They are one layer of a
/// DeltaCache.
Tensor resume_gated_delta(const Backend& backend, const DeltaInputs& inputs, const DeltaWeights& weights,
                          const ResumedRows& rows, const Tensor& states, const Tensor& recent);
Activation resume_gated_delta(const Backend& backend, const DeltaInputs& inputs, const DeltaWeights& weights,
                              const ResumedRows& rows, const Tensor& states, const Tensor& recent, Scaling scaling);

}  // namespace blockdraft::ops
