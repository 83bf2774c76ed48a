// Losses of a student's logits against the target's own distribution.
#pragma once

#include "kernels/loss/distillation.h"
#include "ops/backend.h"

namespace blockdraft::ops {

using kernels::LossMix;

struct TeacherLogits {
  Tensor logits;  // [positions, V]
  Tensor rows;    // [student rows] int32: the row of `logits` that each should match. Any serves where no label is.
};

/// Each [rows], and 0 where the label is negative.
struct Distilled {
  Tensor loss;           // fp32
  Tensor cross_entropy;  // fp32
  Tensor overlap;        // fp32: sum min(p, q)
  Tensor best;           // int32: the student's likeliest token
};

/// Overwrites `logits` with the gradient of each row's own loss. Both sides' logits are from `allocate_logits`. For
/// cross-entropy alone, `teacher` may be empty.
Distilled distil(const Backend& backend, const Tensor& logits, const Tensor& labels, const TeacherLogits& teacher,
                 const LossMix& mix);

}  // namespace blockdraft::ops
