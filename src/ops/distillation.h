// The frozen head with losses against the target's own distribution. Logits exist for `chunk_rows` rows at a time, the
// teacher's as well as the student's.
#pragma once

#include "kernels/distillation.h"
#include "ops/head.h"

namespace blockdraft::ops {

using kernels::LossMix;

struct Teacher {
  Tensor hidden;     // [tokens, H], after the target's final norm, with any row stride
  Tensor positions;  // [rows] int32: the token whose output each row should match. Any value serves where no label is.
};

struct Distilled : HeadLoss {
  Tensor cross_entropy;  // [rows] fp32
  Tensor overlap;        // [rows] fp32: sum min(p, q)

  static Distilled empty_for(const Tensor& hidden);
  Distilled slice(int64_t start, int64_t end) const;
};

/// As `head_loss`. Rows of a chunk that have one position share one row of the teacher's logits.
Distilled distil(const Backend& backend, const Tensor& hidden, const Linear& head, const Tensor& labels,
                 const Teacher& teacher, const LossMix& mix, int64_t chunk_rows);

// The stages of one chunk, for a caller that changes the logits or their gradient.

Tensor logits_of(const Backend& backend, const Tensor& hidden, const Linear& head);
/// Overwrites `logits` with their gradient, and fills `out` but for `grad_hidden`. For cross-entropy alone, `teacher`
/// may be empty.
void distil_logits(const Backend& backend, const Tensor& logits, const Linear& head, const Tensor& labels,
                   const Teacher& teacher, const LossMix& mix, const Distilled& out);

}  // namespace blockdraft::ops
