// Plain DFlash: the backbone and the target's head, with nothing added.
#pragma once

#include "drafter/variants/spec.h"

namespace blockdraft {

const VariantSpec& dflash_spec();

}  // namespace blockdraft
