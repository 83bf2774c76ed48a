// What the drafter is trained to minimise: a mix of terms at each slot, and a weight for each slot.
//
// To add a term:
//   1. Give it a weight in `kernels::LossMix` (kernels/loss/distillation.h).
//   2. Add its value and gradient to the reference in ops/loss/distillation.cpp, and to kernels/loss/distillation.cu.
//   3. Name it in `kTerms` (loss.cpp) and in the help of --loss (python/blockdraft/settings/training.py).
// Slots get their weights in `Objective::set_weights`. A loss with parameters of its own is a variant's AuxiliaryLoss.
#pragma once

#include <string>

#include "kernels/loss/distillation.h"

namespace blockdraft {

struct Loss {
  kernels::LossMix mix;
  double gamma = 0;            // draft k, from 1, has the weight exp(-(k - 1) / gamma); 0 weights all alike
  bool dpace = false;          // instead of `gamma`, weight a slot by what it adds to the expected acceptance length
  bool overlap = false;        // the variant's head needs the overlap with the target's distribution
  bool target_labels = false;  // the target's own choices take the place of the data's tokens; see labels.h
  int64_t head_samples = 0;    // the terms of a slot's gradient that the head's backward pass sums; 0 for all

  /// False only for plain cross-entropy, which needs just the labels.
  bool needs_teacher() const;
  bool needs_final_hidden() const { return needs_teacher() || target_labels; }
};

/// Parses --loss: one term, as "kl", or several with their weights, as "ce:0.1,tv:0.9".
kernels::LossMix parse_loss_mix(const std::string& text);

/// The paper's decay for blocks of 8, 10 and 16, interpolated, and in proportion to the block beyond them.
double default_gamma(int64_t block_size);

}  // namespace blockdraft
