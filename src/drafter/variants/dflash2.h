// DFlash 2: short convolutions over a block's slots around each sublayer, and a selector that rescores each slot's
// likeliest tokens by the token before it.
#pragma once

#include "drafter/variants/spec.h"

namespace blockdraft {

const VariantSpec& dflash2_spec();

}  // namespace blockdraft
