#include "train/optim/optimizer.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/zeros.h>
#include <ATen/ops/zeros_like.h>

#include "base/transfer.h"
#include "drafter/objective.h"

namespace blockdraft {
namespace {

/// What each worker tells the others at the end of a step: the objective's totals, then these.
enum Statistic : int64_t { kSquaredNorm = kTotalCount, kTokens, kStop, kStatisticCount };

constexpr double kClipEpsilon = 1e-6;

}  // namespace

StepFigures PendingStep::await() const {
  done.synchronize();
  const Tensor sums = statistics.to(at::kDouble).sum(0);
  const double* sum = sums.const_data_ptr<double>();
  const double weight = sum[kWeight] > 0 ? sum[kWeight] : 1;  // a step may have no label at all
  return {.loss = sum[kWeightedLoss] / weight,
          .accuracy = sum[kCorrect] / std::max(sum[kLabels], 1.0),
          .gradient_norm = std::sqrt(sum[kSquaredNorm]) / weight,
          .tokens = std::llround(sum[kTokens]),
          .skipped = !std::isfinite(static_cast<float>(sum[kSquaredNorm] + sum[kWeightedLoss])),
          .stop = sum[kStop] > 0};
}

Optimizer::Optimizer(const RunConfig& config, const ops::Backend& backend, Exchange& peers)
    : config_(config.optimizer),
      backend_(backend),
      peers_(peers),
      local_sgd_(config.optimizer.local_sgd()),
      stream_(new_stream(backend.device())) {
  const at::TensorOptions fp32 = backend.tensor_options().dtype(at::kFloat);
  weights_ = allocate_buckets(config.drafter, backend.tensor_options(), peers.size());
  gradients_ = allocate_buckets(config.drafter, fp32, peers.size());
  for (size_t bucket = 0; bucket < gradients_.size(); ++bucket) {
    const Tensor gradient = own(gradients_[bucket]);
    shards_.push_back({.gradient = gradient,
                       .state = {at::zeros_like(gradient), at::zeros_like(gradient), at::zeros_like(gradient)},
                       .weights = own(weights_[bucket])});
  }
  if (config_.rule == OptimizerConfig::kMuon) {
    muon_.emplace(config.drafter, backend, local_sgd_ ? nullptr : &peers, gradients_, shards_);
  }
  weights_ready_.resize(weights_.size());
  updates_ = at::zeros({}, fp32);
  totals_ = at::zeros({kTotalCount}, fp32);
  squared_norm_ = at::zeros({}, fp32);
  statistics_ = at::zeros({peers.size(), kStatisticCount}, fp32);
  host_statistics_ = host_buffer({2, peers.size(), kStatisticCount}, at::kFloat, backend.device());
}

void Optimizer::start_from(const Buckets& initial) {
  for (size_t bucket = 0; bucket < shards_.size(); ++bucket) shards_[bucket].state.master.copy_(own(initial[bucket]));
}

StatePart Optimizer::state() const {
  StatePart part{
      .tensors = {{"updates", updates_}}, .rank = peers_.rank(), .workers = peers_.size(), .whole = local_sgd_};
  for (size_t bucket = 0; bucket < shards_.size(); ++bucket) {
    part.tensors[concat("master.", bucket)] = shards_[bucket].state.master;
    part.tensors[concat("mean.", bucket)] = shards_[bucket].state.mean;
    part.tensors[concat("variance.", bucket)] = shards_[bucket].state.variance;
  }
  return part;
}

void Optimizer::publish() {
  wait_for_caller();
  const c10::StreamGuard guard(stream_);
  for (size_t bucket = 0; bucket < shards_.size(); ++bucket) {
    shards_[bucket].weights.copy_(shards_[bucket].state.master);
    share_weights(bucket, /*average=*/false);
  }
}

void Optimizer::await_weights(int bucket) const { weights_ready_[bucket].block(current_stream(backend_.device())); }

void Optimizer::collect_gradient(int bucket) {
  wait_for_caller();
  const c10::StreamGuard guard(stream_);
  if (!local_sgd_) peers_.reduce_scatter(gradients_[bucket]);
  ops::add_squared_norm(backend_, own(gradients_[bucket]), squared_norm_);
}

PendingStep Optimizer::step(const StepInputs& inputs) {
  wait_for_caller();
  const c10::StreamGuard guard(stream_);
  const Tensor own_statistics = peers_.shard(statistics_);
  own_statistics.narrow(0, 0, kTotalCount).copy_(totals_);
  own_statistics[kSquaredNorm].copy_(squared_norm_);
  own_statistics[kTokens].fill_(inputs.tokens);
  own_statistics[kStop].fill_(inputs.stop);
  totals_.zero_();
  squared_norm_.zero_();
  peers_.all_gather(statistics_);

  PendingStep pending{.statistics = host_statistics_[enqueued_++ % 2], .begun = record_event(stream_)};
  copy_on(stream_, pending.statistics, statistics_);
  const Tensor scale = gradient_scale();
  updates_.add_(scale.ne(0));
  const Update update{.rule = {.learning_rate = inputs.learning_rate, .weight_decay = config_.weight_decay},
                      .scale = scale,
                      .step = updates_};
  if (muon_) {
    Update slower = update;  // the directions do not depend on the rate
    slower.rule.learning_rate *= config_.adamw_lr_share;
    muon_->find_directions(slower);
  }
  for (int bucket = 0; bucket < std::ssize(shards_); ++bucket) {
    muon_ ? muon_->move(bucket, update) : update.by_adamw(backend_, shards_[bucket]);
    share_weights(bucket, inputs.average);
  }
  pending.done = record_event(stream_);
  return pending;
}

Tensor Optimizer::sum_over_workers(const Tensor& values) {
  const c10::StreamGuard guard(stream_);
  const Tensor table = statistics_.new_empty({peers_.size(), values.numel()});
  peers_.shard(table).copy_(values.flatten());
  peers_.all_gather(table);
  return table.cpu().sum(0).view_as(values);
}

void Optimizer::wait_for_caller() const { record_event(current_stream(backend_.device())).block(stream_); }

/// Normalises and clips in one factor, which is 0 for a step that must be skipped. Under local SGD the workers skip
/// together, as the step is reported once.
Tensor Optimizer::gradient_scale() const {
  const Tensor all = statistics_.sum(0);
  const Tensor sum = local_sgd_ ? peers_.shard(statistics_) : all;
  Tensor scale = sum[kWeight].reciprocal();
  if (config_.clip > 0) {
    scale = scale * (config_.clip / (sum[kSquaredNorm].sqrt() * scale + kClipEpsilon)).clamp_max(1);
  }
  return scale.where((all[kSquaredNorm] + all[kWeightedLoss] + scale).isfinite(), 0);
}

void Optimizer::share_weights(size_t bucket, bool average) {
  if (!local_sgd_) {
    peers_.all_gather(weights_[bucket]);
  } else if (average) {
    const Tensor& master = shards_[bucket].state.master;
    peers_.reduce_scatter(master);
    peers_.shard(master).div_(peers_.size());
    peers_.all_gather(master);
    weights_[bucket].copy_(master);
  }
  weights_ready_[bucket] = record_event(stream_);
}

}  // namespace blockdraft
