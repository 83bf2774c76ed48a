// Packs micro-batches, runs the frozen model on them, and sends its taps to the drafter workers.
#include <ATen/ops/empty.h>

#include "base/graph.h"
#include "train/pipeline/pipeline_state.h"

namespace blockdraft {
namespace {

class TargetWorker {
 public:
  TargetWorker(PipelineState& workshop, int64_t index)
      : workshop_(workshop),
        assignment_(workshop.assignment),
        index_(index),
        meter_(workshop.meters[index]),
        seat_(assignment_.targets[index]),
        compute_(current_stream(meter_.device)),
        outbound_(new_stream(meter_.device)),
        table_storage_(at::empty({workshop.capacity.buffer_size()}, at::device(meter_.device).dtype(at::kInt))),
        features_(
            at::empty({workshop.capacity.tokens, assignment_.recipe.readout_width()}, seat_.backend->tensor_options())),
        forward_([this](const Graph::Pause& /*pause*/) { seat_.read_out(tables_, rows_of(features_)); }) {
    if (std::ranges::any_of(assignment_.drafters, [&](const auto& seat) { return is_far(seat.backend->device()); })) {
      outbox_ = features_.new_empty(features_.sizes());
    }
  }

  void run() {
    // The target reads only the tables that come first, so shapes with equally many tokens share a graph.
    const auto run_on_padding = [&](const BatchShape& shape) {
      load(blank_tables(shape));
      forward_[shape.tokens].run();
    };
    const auto capture = [&](const BatchShape& shape, GraphPool pool) {
      load(blank_tables(shape));
      forward_.capture(shape.tokens, pool);
    };
    workshop_.pass_start_gate(meter_, *seat_.backend, {workshop_.shapes.lengths(), run_on_padding, capture});

    // One job waits on the device behind the one that runs: the device never idles, and a slow one claims no more.
    Span previous;
    while (const auto claim = next_claim()) retire(std::exchange(previous, serve(claim->job, claim->slot)));
    retire(previous);
    meter_.now("done");
  }

 private:
  struct Span {
    Event begun;
    Event done;
  };

  std::optional<FeatureQueue::Claim> next_claim() {
    meter_.now("waiting for a drafter to take its last taps");
    return workshop_.conveyor.claim();
  }

  Span serve(const Job& job, Slot& slot) {
    meter_.now("running the target");
    Span span{.begun = record_event(compute_)};
    const bool lesson = job.kind == Job::kLesson;
    const MicroBatch batch =
        lesson ? assignment_.data.micro_batch(job.index) : MicroBatch{.rows = assignment_.exam.batches()[job.index]};
    slot.tables = {slot.table_storage,
                   lesson ? workshop_.shapes.for_lesson(batch) : workshop_.shapes.for_exam(batch.rows, 0)};
    slot.tables.fill(batch.rows, batch.anchors, assignment_.recipe.drafter.mask_token);
    slot.tokens = std::ssize(batch.rows.tokens);
    if (lesson) assignment_.probe(Role::kTarget, index_, job.index);

    FeatureCache* const cache = lesson ? assignment_.feature_cache : nullptr;
    const int64_t group = cache ? assignment_.data.group_of(job.index) : 0;
    if (const Tensor kept = cache ? cache->find(group, slot.tables.shape.tokens) : Tensor(); kept.defined()) {
      slot.filled.push(last_hop(kept, slot));
    } else {
      load(slot.tables);
      forward_[tables_.shape.tokens].run();
      slot.filled.push(send(slot));
      if (cache) cache->keep(group, rows_of(features_));
    }
    meter_.micro_batches += lesson ? 1 : 0;
    span.done = record_event(compute_);
    return span;
  }

  void load(const BatchTables& host_tables) {
    tables_ = {table_storage_, host_tables.shape};
    copy_on(compute_, tables_.buffer, host_tables.buffer);
  }

  /// As many as the loaded tables have tokens.
  Tensor rows_of(const Tensor& buffer) const { return buffer.narrow(0, 0, tables_.shape.tokens); }

  bool is_far(at::Device device) const { return device != meter_.device || workshop_.stages(meter_.device, device); }

  /// Returns when the slot will be full. Far copies leave from the outbox, so the next pass need not wait for them.
  Event send(const Slot& slot) {
    if (!is_far(slot.features.device())) {
      copy_on(compute_, rows_of(slot.features), rows_of(features_));
      return record_event(compute_);
    }
    record_event(outbound_).block(compute_);
    copy_on(compute_, rows_of(outbox_), rows_of(features_));
    record_event(compute_).block(outbound_);
    if (!workshop_.stages(meter_.device, slot.features.device())) {
      copy_on(outbound_, rows_of(slot.features), rows_of(outbox_));
      return record_event(outbound_);
    }
    copy_on(outbound_, rows_of(slot.staging), rows_of(outbox_));
    record_event(outbound_).block(slot.inbound);
    return last_hop(rows_of(slot.staging), slot);
  }

  static Event last_hop(const Tensor& on_host, const Slot& slot) {
    copy_on(slot.inbound, slot.features.narrow(0, 0, on_host.size(0)), on_host);
    return record_event(slot.inbound);
  }

  void retire(const Span& span) {
    span.done.synchronize();
    meter_.busy_seconds += span.begun.seconds_until(span.done);
  }

  PipelineState& workshop_;
  const PipelineInputs& assignment_;
  int64_t index_;
  WorkerStatus& meter_;
  const TargetSeat& seat_;
  c10::Stream compute_;
  c10::Stream outbound_;

  Tensor table_storage_;
  BatchTables tables_;
  Tensor features_;
  Graphs<int64_t> forward_;  // by tokens
  Tensor outbox_;
};

}  // namespace

void run_target_worker(PipelineState& workshop, int64_t index) {
  run_worker<TargetWorker>(workshop, index, workshop.assignment.targets[index].backend->device());
}

}  // namespace blockdraft
