// What config.json tells of a target that another program runs, and whose family may have no implementation here.
#pragma once

#include "target/info.h"

namespace blockdraft {

/// That of `TargetConfig::read` where the model is implemented, and otherwise from the keys that most families share.
/// A RoPE scaling that is not implemented is refused if it is needed, and else left out.
TargetInfo read_target_info(const Path& folder, bool needs_rope_scaling = false);

/// The language model's keys: a section of a multimodal model's config, or else the whole config.
Config language_model_config(const Config& model);

}  // namespace blockdraft
