// The likeliest tokens of each row of logits, among which DFlash 2's selector chooses.
#pragma once

#include "kernels/loss/head.h"
#include "ops/backend.h"

namespace blockdraft::ops {

/// Each [rows, count]: the likeliest first, and the lowest token of equals.
struct CandidateLogits {
  Tensor tokens;  // int32
  Tensor logits;  // fp32
};

/// logits [rows, V] may have any row stride. If there are labels, [rows] int32, one that is not among its row's
/// candidates replaces the last, and a negative one gives tokens of -1 and logits of 0.
CandidateLogits top_candidates(const Backend& backend, const Tensor& logits, int64_t count, const Tensor& labels = {});

/// For ops that find candidates on their way: their memory (undefined if `count` is 0), and what a kernel takes.
CandidateLogits allocate_candidates(const Tensor& logits, int64_t count);
kernels::Candidates kernel_candidates(const CandidateLogits& candidates);

}  // namespace blockdraft::ops
