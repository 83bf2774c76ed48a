// The path of release 0.1. New code includes blockdraft/generate.h.
#pragma once

#include "generate/replies.h"

namespace blockdraft {

using Readout = OutputRequest;

}  // namespace blockdraft
