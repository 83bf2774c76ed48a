// Packs batches, has the feature source compute their features, and sends those to the drafter workers.
#include <ATen/ops/empty.h>

#include "train/pipeline/pipeline_state.h"

namespace blockdraft {
namespace {

class TargetWorker {
 public:
  TargetWorker(PipelineState& state, int64_t index)
      : state_(state),
        inputs_(state.inputs),
        index_(index),
        status_(state.statuses[index]),
        backend_(*inputs_.targets[index]),
        compute_(current_stream(backend_.device())),
        outbound_(new_stream(backend_.device())),
        producer_(inputs_.source.producer(backend_, state.capacity, ops::dtype_of(inputs_.plan.precision))) {
    if (std::ranges::any_of(inputs_.drafters, [&](const auto& drafter) { return is_remote(drafter->device()); })) {
      outgoing_ = at::empty({state.capacity.tokens, inputs_.config.feature_width()},
                            backend_.tensor_options().dtype(ops::dtype_of(inputs_.plan.precision)));
    }
  }

  void run() {
    const auto run_on_padding = [&](const BatchShape& shape) { producer_->produce(blank_tables(shape), {}); };
    const auto capture = [&](const BatchShape& shape, GraphPool pool) { producer_->capture(shape, pool); };
    state_.warm_up_and_start(status_, backend_, {state_.shapes.lengths(), run_on_padding, capture});

    // One task waits on the device behind the one that runs: the device never idles, and a slow one claims no more.
    Span previous;
    while (const auto claim = next_claim()) await(std::exchange(previous, serve(claim->task, claim->buffer)));
    await(previous);
    status_.set_activity("done");
  }

 private:
  struct Span {
    Event begun;
    Event done;
  };

  std::optional<FeatureQueue::Claim> next_claim() {
    status_.set_activity("waiting for a drafter to take its last taps");
    return state_.feature_queue.claim();
  }

  Span serve(const Task& task, FeatureBuffer& buffer) {
    status_.set_activity("running the target");
    Span span{.begun = record_event(compute_)};
    const bool trains = task.kind == Task::kTrain;
    const MicroBatch batch =
        trains ? inputs_.data.micro_batch(task.index) : MicroBatch{.rows = inputs_.evaluation.rows_of(task.index)};
    buffer.tables = {buffer.table_storage,
                     trains ? state_.shapes.for_training(batch) : state_.shapes.for_evaluation(batch.rows, 0)};
    buffer.tables.fill(batch.rows, batch.anchors, inputs_.config.drafter.mask_token);
    buffer.tokens = std::ssize(batch.rows.tokens);
    if (trains) inputs_.probes.on_micro_batch(Role::kTarget, index_, task.index);

    const auto group = trains ? std::optional(inputs_.data.group_of(task.index)) : std::nullopt;
    buffer.filled.push(send(producer_->produce(buffer.tables, group), buffer));
    producer_->after_send();
    status_.micro_batches += trains ? 1 : 0;
    span.done = record_event(compute_);
    return span;
  }

  bool is_remote(at::Device device) const {
    return device != backend_.device() || state_.stages(backend_.device(), device);
  }

  /// Returns the event at which the buffer is full. A copy to another device leaves from `outgoing_`, on a stream of
  /// its own, so the next pass need not wait for it.
  Event send(const Tensor& features, const FeatureBuffer& buffer) {
    const auto used = [&](const Tensor& rows) { return rows.narrow(0, 0, features.size(0)); };
    const auto upload = [&](const Tensor& on_host) {
      copy_on(buffer.inbound, used(buffer.features), on_host);
      return record_event(buffer.inbound);
    };
    if (features.device() != backend_.device()) return upload(features);
    if (!is_remote(buffer.features.device())) {
      copy_on(compute_, used(buffer.features), features);
      return record_event(compute_);
    }
    record_event(outbound_).block(compute_);
    copy_on(compute_, used(outgoing_), features);
    record_event(compute_).block(outbound_);
    if (!state_.stages(backend_.device(), buffer.features.device())) {
      copy_on(outbound_, used(buffer.features), used(outgoing_));
      return record_event(outbound_);
    }
    copy_on(outbound_, used(buffer.staging), used(outgoing_));
    record_event(outbound_).block(buffer.inbound);
    return upload(used(buffer.staging));
  }

  void await(const Span& span) {
    span.done.synchronize();
    status_.busy_seconds += span.begun.seconds_until(span.done);
  }

  PipelineState& state_;
  const PipelineInputs& inputs_;
  int64_t index_;
  WorkerStatus& status_;
  const ops::Backend& backend_;
  c10::Stream compute_;
  c10::Stream outbound_;
  std::unique_ptr<FeatureProducer> producer_;
  Tensor outgoing_;
};

}  // namespace

void run_target_worker(PipelineState& state, int64_t index) {
  run_worker<TargetWorker>(state, index, state.inputs.targets[index]->device());
}

}  // namespace blockdraft
