// What the drafter is trained to minimise.
#pragma once

#include <string>

#include "kernels/loss/distillation.h"

namespace blockdraft {

struct Loss {
  kernels::LossMix mix;
  double gamma = 0;      // draft k, from 1, has the weight exp(-(k - 1) / gamma); 0 weights all alike
  bool dpace = false;    // instead, a slot weighs what it adds to the expected length of the accepted prefix
  bool overlap = false;  // with the target's distribution is needed, whatever the mix

  bool needs_teacher() const { return overlap || mix.ce != 1 || mix.kl != 0 || mix.tv != 0 || mix.lk != 0; }
};

/// "kl", or "ce:0.1,tv:0.9".
kernels::LossMix parse_loss_mix(const std::string& text);

/// The paper's decay for blocks of 8, 10 and 16, interpolated, and in proportion to the block beyond them.
double default_gamma(int64_t block_size);

}  // namespace blockdraft
