// DFlash 2: short convolutions over a block's slots around each sublayer, and a selector that rescores each slot's
// likeliest tokens by the token before it.
#pragma once

#include "drafter/variants/variant.h"

namespace blockdraft {

std::shared_ptr<const Variant> make_dflash2(const Config& keys);

}  // namespace blockdraft
