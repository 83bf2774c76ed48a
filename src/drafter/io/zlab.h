// The z-lab layout's config.json: a transformers config, with the drafter's own keys under "dflash_config".
#pragma once

#include "base/json.h"
#include "drafter/config.h"

namespace blockdraft {

DrafterConfig read_zlab_config(const Config& file, const TargetInfo& target);
Json zlab_config(const DrafterConfig& config, const TargetInfo& target);

}  // namespace blockdraft
