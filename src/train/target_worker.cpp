// Packs micro-batches, runs the frozen model on them, and sends its taps to the drafter workers.
#include <ATen/ops/empty.h>

#include "base/graph.h"
#include "train/workshop.h"

namespace blockdraft {
namespace {

class TargetWorker {
 public:
  TargetWorker(Workshop& workshop, int64_t index)
      : workshop_(workshop),
        assignment_(workshop.assignment),
        index_(index),
        meter_(workshop.meters[index]),
        seat_(assignment_.targets[index]),
        compute_(current_stream(meter_.device)),
        outbound_(new_stream(meter_.device)),
        table_storage_(at::empty({workshop.capacity.buffer_size()}, at::device(meter_.device).dtype(at::kInt))),
        forward_([this](const Graph::Pause& /*pause*/) {
          features_.reset();
          features_ = seat_.features(tables_);
        }) {
    if (std::ranges::any_of(assignment_.drafters, [&](const auto& seat) { return is_far(seat.backend->device()); })) {
      outbox_ =
          at::empty({workshop.capacity.tokens, assignment_.recipe.readout_width()}, seat_.backend->tensor_options());
    }
  }

  void run() {
    const auto run_on_padding = [&] {
      const BatchTables padding(at::empty(table_storage_.sizes(), at::kInt), workshop_.shape_for({}, 0));
      padding.fill({}, {}, 0);
      compute(padding);
    };
    const auto capture = [&] { forward_.capture(new_graph_pool(meter_.device)); };
    workshop_.pass_start_gate(meter_, *seat_.backend, {run_on_padding, capture, run_on_padding});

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

  std::optional<Conveyor::Claim> next_claim() {
    meter_.now("waiting for a drafter to take its last taps");
    return workshop_.conveyor.claim();
  }

  Span serve(const Job& job, Slot& slot) {
    meter_.now("running the target");
    Span span{.begun = mark(compute_)};
    const bool lesson = job.kind == Job::kLesson;
    const MicroBatch batch =
        lesson ? assignment_.data.micro_batch(job.index) : MicroBatch{.rows = assignment_.exam.batches()[job.index]};
    slot.tables = {slot.table_storage, workshop_.shape_for(batch.rows, std::ssize(batch.anchors))};
    slot.tables.fill(batch.rows, batch.anchors, assignment_.recipe.drafter.mask_token);
    slot.tokens = std::ssize(batch.rows.tokens);
    if (lesson) assignment_.probe(Role::kTarget, index_, job.index);

    FeatureCache* const cache = lesson ? assignment_.feature_cache : nullptr;
    const int64_t group = cache ? assignment_.data.group_of(job.index) : 0;
    if (const Tensor kept = cache ? cache->find(group, slot.tables.shape.tokens) : Tensor(); kept.defined()) {
      slot.filled.push(last_hop(kept, slot));
    } else {
      compute(slot.tables);
      slot.filled.push(send(slot));
      if (cache) cache->keep(group, features_);
    }
    meter_.micro_batches += lesson ? 1 : 0;
    span.done = mark(compute_);
    return span;
  }

  void compute(const BatchTables& host_tables) {
    tables_ = {table_storage_, host_tables.shape};
    copy_on(compute_, tables_.buffer, host_tables.buffer);
    forward_.run();
  }

  bool is_far(at::Device device) const { return device != meter_.device || workshop_.stages(meter_.device, device); }

  /// Returns when the slot will be full. Far copies leave from the outbox, so the next pass need not wait for them.
  Event send(const Slot& slot) {
    const auto rows_of = [&](const Tensor& buffer) { return buffer.narrow(0, 0, features_.size(0)); };
    if (!is_far(slot.features.device())) {
      copy_on(compute_, rows_of(slot.features), features_);
      return mark(compute_);
    }
    mark(outbound_).block(compute_);
    copy_on(compute_, rows_of(outbox_), features_);
    mark(compute_).block(outbound_);
    if (!workshop_.stages(meter_.device, slot.features.device())) {
      copy_on(outbound_, rows_of(slot.features), rows_of(outbox_));
      return mark(outbound_);
    }
    copy_on(outbound_, rows_of(slot.staging), rows_of(outbox_));
    mark(outbound_).block(slot.inbound);
    return last_hop(rows_of(slot.staging), slot);
  }

  static Event last_hop(const Tensor& on_host, const Slot& slot) {
    copy_on(slot.inbound, slot.features.narrow(0, 0, on_host.size(0)), on_host);
    return mark(slot.inbound);
  }

  void retire(const Span& span) {
    span.done.synchronize();
    meter_.busy_seconds += span.begun.seconds_until(span.done);
  }

  Workshop& workshop_;
  const Assignment& assignment_;
  int64_t index_;
  Meter& meter_;
  const TargetSeat& seat_;
  c10::Stream compute_;
  c10::Stream outbound_;

  Tensor table_storage_;
  BatchTables tables_;
  Graph forward_;
  Tensor features_;
  Tensor outbox_;
};

}  // namespace

void run_target_worker(Workshop& workshop, int64_t index) {
  run_worker<TargetWorker>(workshop, index, workshop.assignment.targets[index].backend->device());
}

}  // namespace blockdraft
