// The drafter in a run's saved state. It is read on the host and takes no lock, so the run may be going on.
#pragma once

#include "drafter/feature_scales.h"
#include "train/checkpoint/checkpoint.h"

namespace blockdraft {

/// The weights of a checkpoint in bf16, for features as they are. Under local SGD they are the mean over the workers.
Buckets read_saved_weights(const Checkpoints& checkpoints, int64_t step, const DrafterConfig& config,
                           const FeatureScales& scales, bool local_sgd);

/// Writes to `out` in the z-lab layout the drafter of `source`, which is a checkpoint's folder, or a run's folder for
/// its newest checkpoint that is intact. Without `weights` it writes only config.json. Returns a warning for each
/// damaged checkpoint that it passed over.
std::vector<std::string> write_saved_drafter(const Path& source, const Path& target_folder, const Path& out,
                                             bool weights);

}  // namespace blockdraft
