// One drafter worker's share of clipping and the update, with its shard of the state (ZeRO-1). It works on a stream of
// its own, bucket by bucket, so exchanging gradients overlaps the backward pass and updating weights overlaps the next
// forward pass.
#pragma once

#include "drafter/weights.h"
#include "train/checkpoint/checkpoint.h"
#include "train/config/run_config.h"
#include "train/distributed/exchange.h"
#include "train/optim/muon.h"

namespace blockdraft {

struct StepInputs {
  double learning_rate = 0;
  int64_t tokens = 0;    // that this worker learned from
  bool stop = false;     // this worker was asked to
  bool average = false;  // the workers' weights, under local SGD
};

/// Over all workers, and the same on each.
struct StepFigures {
  double loss = 0;
  double accuracy = 0;
  double gradient_norm = 0;
  int64_t tokens = 0;
  bool skipped = false;  // for a loss or gradient that is not finite
  bool stop = false;
};

/// A step that the device may not have reached. It can be read until the step after the next is enqueued.
struct PendingStep {
  Tensor statistics;  // on the host, a row for each worker
  Event begun;
  Event done;

  StepFigures await() const;
};

class Optimizer {
 public:
  Optimizer(const RunConfig& config, const ops::Backend& backend, Exchange& peers);

  const Buckets& weights() const { return weights_; }
  /// Sums, not yet divided by the weight of the step's labels, which no worker knows before the step's end.
  const Buckets& gradients() const { return gradients_; }
  const Tensor& totals() const { return totals_; }

  /// Takes the master weights from whole fp32 buckets.
  void start_from(const Buckets& initial);
  /// Views of what a checkpoint holds. Read them on `stream()`.
  StatePart state() const;
  /// Makes every worker's weights those of the master weights, after `start_from` or a restore.
  void publish();

  // These order the caller's current stream with the optimizer's, and never wait for the device.
  void await_weights(int bucket) const;
  void collect_gradient(int bucket);
  /// Every bucket must have been collected.
  PendingStep step(const StepInputs& inputs);

  /// Adds up a small host vector over the workers. Waits for the device.
  Tensor sum_over_workers(const Tensor& values);

  c10::Stream stream() const { return stream_; }

 private:
  /// The part of a bucket that this worker updates.
  Tensor own(const Tensor& bucket) const { return local_sgd_ ? bucket : peers_.shard(bucket); }
  void wait_for_caller() const;
  Tensor gradient_scale() const;
  void share_weights(size_t bucket, bool average);

  const OptimizerConfig& config_;
  const ops::Backend& backend_;
  Exchange& peers_;
  bool local_sgd_;  // each worker has the whole state, and its own gradients
  c10::Stream stream_;

  Buckets weights_;
  Buckets gradients_;
  std::vector<Shard> shards_;
  std::optional<Muon> muon_;
  std::vector<Event> weights_ready_;
  Tensor updates_;  // steps that were not skipped
  Tensor totals_;
  Tensor squared_norm_;
  Tensor statistics_;
  Tensor host_statistics_;  // of the last two steps
  int64_t enqueued_ = 0;
};

}  // namespace blockdraft
