// The arguments of the selector's kernels. ops/variants/selector.h has the equations. Widths are multiples of 8.
#pragma once

#include "kernels/loss/head.h"

namespace blockdraft::kernels {

/// What the candidates' scores are made of.
struct SelectorScores {
  Candidates candidates;
  const Bf16* projected;     // [rows, rank]
  const Bf16* predecessors;  // [vocabulary, rank]
  const Bf16* successors;    // [vocabulary, rank]
  int rank;
};

/// Gradients are those of each row's own loss, unless their name says that they are weighted.
struct SelectorLoss {
  SelectorScores scores;
  const int32_t* previous;      // [rows]
  const int32_t* labels;        // [rows]; a negative one gives zeros
  const float* weights;         // [rows]
  const Bf16* head;             // [vocabulary, width]
  float* loss;                  // [rows]
  float* weighted_grad_scores;  // [rows, candidates]
  float* context;               // this and the next three are [rows, rank]
  float* grad_predecessor;
  Bf16* grad_projected;
  Bf16* weighted_grad_projected;
  Bf16* grad_hidden;  // [rows, width]: what flows through the candidates' logits
  int64_t rows;
  int width;
};
void run(const SelectorLoss& arguments, Stream stream);

struct SelectorDraft {
  SelectorScores scores;   // of blocks * drafts rows
  const int32_t* anchors;  // [blocks]
  Bf16* logits;            // [blocks * drafts, vocabulary]; the candidates' are overwritten
  int64_t vocabulary;
  int64_t blocks;
  int drafts;
};
void run(const SelectorDraft& arguments, Stream stream);

}  // namespace blockdraft::kernels
