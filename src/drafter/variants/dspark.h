// DSpark: every slot predicts the token after its own. A Markov head adds a low-rank bias to the logits that depends on
// the token before. A confidence head estimates whether each draft will be accepted, so that engines can verify fewer.
#pragma once

#include "drafter/variants/spec.h"

namespace blockdraft {

const VariantSpec& dspark_spec();

}  // namespace blockdraft
