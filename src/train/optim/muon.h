// Muon for a drafter's matrices, with AdamW for its gains. Its steps are scaled to the size of AdamW's, so that one
// learning rate serves both. Nothing here waits for the device.
#pragma once

#include "drafter/config.h"
#include "ops/rowwise/adamw.h"

namespace blockdraft {

/// One step of one worker's shard of a bucket.
struct Update {
  ops::AdamWSettings rule;
  at::Tensor gradient;
  at::Tensor scale;  // as `adamw_step` takes these two
  at::Tensor step;
  ops::AdamWState state;
  at::Tensor weights;

  void by_adamw(const ops::Backend& backend) const {
    ops::adamw_step(backend, rule, gradient, scale, step, state, weights);
  }
  /// The elements that `parameter`, a view of the whole gradient bucket, has in this shard.
  Update of(const at::Tensor& parameter) const;
};

/// First half: advances the momentum, which takes the place of AdamW's mean, and overwrites the gradient with the
/// direction to move in. A gain is done after this.
void begin_muon(const ops::Backend& backend, const Update& shard, const at::Tensor& parameter);

/// Second half, once `parameter` holds the directions of all shards: orthogonalises it, and moves this shard's part.
void finish_muon(const ops::Backend& backend, const Update& shard, const at::Tensor& parameter);

int64_t muon_scratch_bytes(const DrafterConfig& config, int64_t element_bytes);

/// One step's, for the busiest worker. Each orthogonalises the whole of every matrix that reaches into its shard.
double muon_flops(const DrafterConfig& config, int64_t shards);

}  // namespace blockdraft
