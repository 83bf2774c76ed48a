// A drafter's passes over inputs at fixed addresses, so that each can be a CUDA graph.
#pragma once

#include <set>

#include "base/graph.h"
#include "data/tables.h"
#include "drafter/backward.h"
#include "drafter/feature_scales.h"
#include "train/optim/optimizer.h"
#include "train/plan/plan.h"

namespace blockdraft {

/// Everything runs on the current stream.
class DrafterPasses {
 public:
  DrafterPasses(const RunConfig& config, const Plan& plan, const BatchShape& capacity, Drafter drafter,
                const Optimizer& optimizer, const FeatureScales& scales);
  DrafterPasses(const DrafterPasses&) = delete;
  DrafterPasses& operator=(const DrafterPasses&) = delete;

  /// Each copies its argument in, and the features are scaled on the way. The tables are on the host. Those of a long
  /// row or a tree are scaled and read `in_place`, so they must stay until its passes have run.
  void load_tables(const BatchTables& tables);
  void load_features(const Tensor& features, bool in_place);
  /// Moves `count` of those features towards the front, which puts a branch's after the start that it shares.
  void move_features(int64_t from, int64_t to, int64_t count) const;

  /// The first micro-batch of a step overwrites the gradients, and the others add to them.
  void forward_backward(bool first_of_step, const BucketHooks& hooks) const;
  /// How many drafts the chain gets right at each loaded anchor, int32 on the host. Waits for the device.
  Tensor count_accepted() const;

  /// Which passes a run has at some shape.
  struct Passes {
    BatchShape shape;
    bool accumulates = false;
    bool evaluates = false;
  };
  /// Both load tables with no label, so the passes add nothing.
  void run_each(const Passes& passes);
  void capture(const Passes& passes, GraphPool pool);

 private:
  bool is_long() const { return long_features_.defined(); }
  DrafterBatch loaded_batch() const;
  Graph::Work training_work(bool first_of_step) const;
  void fill_accepted() const;

  const Plan& plan_;
  const Optimizer& optimizer_;
  Drafter drafter_;
  Objective objective_;

  Tensor table_storage_;
  BatchTables tables_;
  Tensor features_;
  Tensor long_features_;  // if they are read in place
  Tensor feature_multipliers_;
  Tensor accepted_;
  Graphs<BatchShape> first_of_step_;
  Graphs<BatchShape> later_in_step_;
  Graph evaluation_;
  std::set<BatchShape> warmed_up_;
};

}  // namespace blockdraft
