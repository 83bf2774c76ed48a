// Muon for the matrices of a drafter's backbone, with AdamW for its other parameters. Its steps are scaled to the size
// of AdamW's, so that one learning rate serves both. With kernels, nothing here waits for the device.
#pragma once

#include "drafter/weights.h"
#include "ops/rowwise/adamw.h"
#include "train/distributed/exchange.h"

namespace blockdraft {

/// What one worker updates of a bucket, or a part of that. All are views of one size.
struct Shard {
  Tensor gradient;
  ops::AdamWState state;  // under Muon `mean` holds the momentum
  Tensor weights;
};

/// What all parameters share in one step.
struct Update {
  ops::AdamWSettings rule;
  Tensor scale;  // as `adamw_step` takes these two
  Tensor step;

  void by_adamw(const ops::Backend& backend, const Shard& shard) const {
    ops::adamw_step(backend, rule, shard.gradient, scale, step, shard.state, shard.weights);
  }
};

/// A worker advances and moves its own shards, but orthogonalises whole matrices, each of which has one owner. The
/// directions travel both ways in the gradient buckets.
class Muon {
 public:
  /// `shards` has one for each bucket of `gradients`. `peers` is null if this worker's shards are the whole buckets.
  Muon(const DrafterConfig& config, const ops::Backend& backend, Exchange* peers, Buckets gradients,
       const std::vector<Shard>& shards);

  /// Overwrites the gradients with the directions to move in. What AdamW updates is done after this.
  void find_directions(const Update& update) const;
  /// Then moves this worker's shard of a bucket's matrices.
  void move(int bucket, const Update& update) const;

 private:
  /// A shard, cut where matrices meet other parameters.
  struct Parts {
    std::vector<Shard> matrices;
    std::vector<Shard> others;
  };

  const ops::Backend& backend_;
  Exchange* peers_;
  Buckets gradients_;
  std::vector<Parts> parts_;                  // of each bucket
  std::vector<std::vector<Tensor>> batches_;  // this worker's matrices, as views of the gradients
  std::vector<Tensor> unowned_;               // the other workers'
  Tensor scratch_;
};

/// Each figure is of the worker that needs most.
struct MuonCost {
  int64_t scratch_elements;
  double flops;  // in one step
};
MuonCost muon_cost(const DrafterConfig& config, int64_t shards);

}  // namespace blockdraft
