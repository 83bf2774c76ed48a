// Drafters on disk. Every layout is a config.json beside safetensors with the same tensor names, so layouts differ only
// in their config: zlab.h and speculators.h each read and write one.
#pragma once

#include "drafter/io/speculators.h"
#include "drafter/io/tensors.h"
#include "drafter/io/zlab.h"

namespace blockdraft {

/// Reads either layout. Refuses a drafter that this code would misread, or that was made for another target. A target
/// whose vocabulary was only resized is not another, and the result has its size.
DrafterConfig read_drafter_config(const Path& folder, const TargetInfo& target);

/// The same for a warm start, which may replace a mask token that the target lacks.
DrafterConfig read_initial_config(const Path& folder, const TargetInfo& target);

/// For training, which scales no logits: the stored drafter's scale is folded into the weights, and its soft cap is
/// lost. A reduced vocabulary is widened. `weights` may be those of a variant that extends it.
void read_initial_weights(const Path& folder, const TargetInfo& target, const Buckets& weights);

/// The settings that do not show in any tensor's shape, so that an engine can get them wrong and still run.
Json served_settings(const DrafterConfig& config, const Reductions& reductions = {});

/// Writes the z-lab layout. The weights are stored in bf16, as engines expect. Their header holds the
/// `served_settings`, by which `check` finds a config that was edited later.
void write_drafter(const Path& folder, const DrafterConfig& config, const TargetInfo& target, const Buckets& weights,
                   const Reductions& reductions = {});

/// The same weights in the speculators layout.
void write_speculators_drafter(const Path& folder, const DrafterConfig& config, const TargetInfo& target,
                               const Verifier& verifier, const Buckets& weights, const Reductions& reductions = {});

}  // namespace blockdraft
