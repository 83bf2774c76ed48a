// How other trainers spell what the z-lab layout spells one way.
#pragma once

#include "base/json.h"
#include "base/safetensors.h"

namespace blockdraft::io {

/// The config.json in `folder`, with the keys of SpecForge, NeMo, ModelOpt and Meta put as z-lab would put them.
Config read_config_file(const Path& folder);

/// The tensors in `folder`, by z-lab's names.
NamedTensors read_tensor_files(const Path& folder);

}  // namespace blockdraft::io
