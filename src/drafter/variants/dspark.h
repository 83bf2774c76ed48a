// DSpark: every slot predicts the token after its own, a Markov head adds to the logits a low-rank bias for the token
// before, and a confidence head estimates each draft's chance, by which engines shorten verification.
#pragma once

#include "drafter/variants/variant.h"

namespace blockdraft {

std::shared_ptr<const Variant> make_dspark(const Config& keys);

}  // namespace blockdraft
