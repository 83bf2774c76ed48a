// Learns from its share of each step's micro-batches, and updates, examines and saves in step with its peers.
#include <ATen/ops/empty.h>

#include "drafter/io/layout.h"
#include "train/pipeline/drafter_passes.h"
#include "train/pipeline/pipeline_state.h"

namespace blockdraft {
namespace {

constexpr int64_t kMostSkipsInARow = 10;

class DrafterWorker {
 public:
  DrafterWorker(PipelineState& workshop, int64_t index)
      : workshop_(workshop),
        assignment_(workshop.assignment),
        recipe_(assignment_.recipe),
        schedule_(workshop.schedule),
        index_(index),
        meter_(workshop.meters[assignment_.targets.size() + index]),
        seat_(assignment_.drafters[index]),
        saver_(workshop.savers.empty() ? nullptr : &workshop.savers[index]),
        compute_(current_stream(meter_.device)),
        peers_(assignment_.cluster.process_group.empty() ? workshop.drafter_group.join(index, meter_.device)
                                                         : join_process_group(assignment_.cluster.process_group)),
        optimizer_(recipe_, *seat_.backend, *peers_),
        learner_(recipe_, assignment_.plan, workshop.capacity,
                 Drafter(recipe_.drafter, seat_.backend, seat_.vocabulary, optimizer_.weights()), optimizer_) {}

  void run() {
    set_up();
    int64_t step = schedule_.resumed_from;
    examine(step);
    // A step's figures are read only once the next is enqueued, so the device never waits for the host.
    while (step < schedule_.steps() && !stopping_) {
      ++step;
      settle(std::exchange(unsettled_, train(step)));
      if (!stopping_ || step == schedule_.steps()) examine(step);
      if (saver_ && (stopping_ || schedule_.saves_after(step))) save(step);
    }
    settle(std::exchange(unsettled_, {}));
    meter_.now("saving");
    if (saver_) saver_->await_written();
    meter_.now("done");
    workshop_.mail.push([&workshop = workshop_, step, weights = index_ == 0 ? optimizer_.weights() : Buckets()] {
      workshop.outcome.last_step = step;
      if (!weights.empty()) workshop.outcome.weights = weights;
      ++workshop.drafters_done;
    });
  }

 private:
  struct Step {
    int64_t number = 0;
    PendingStep update;
    std::vector<std::pair<Event, Event>> passes;
    bool saved = false;
  };

  void set_up() {
    load_state();
    if (saver_) saver_->allocate(optimizer_.state(), meter_.device);
    const auto passes = [&](const BatchShape& shape) {
      return DrafterPasses::Passes{
          .shape = shape,
          .accumulates = recipe_.accumulate() > schedule_.drafters,
          .guesses = !assignment_.exam.batches().empty() && shape == workshop_.shapes.for_exam({}, 0)};
    };
    const auto run = [&](const BatchShape& shape) { learner_.run_each(passes(shape)); };
    const auto capture = [&](const BatchShape& shape, GraphPool pool) { learner_.capture(passes(shape), pool); };
    const auto rehearse = [&] {  // with no label, so it changes nothing
      learner_.learn(/*first_of_step=*/true, hooks(/*last_of_step=*/true));
      optimizer_.step({}).await();
      optimizer_.sum_over_workers(assignment_.exam.blank_sheet().counts);
    };
    await_all_weights();
    workshop_.pass_start_gate(meter_, *seat_.backend, {workshop_.shapes.all(), run, capture, rehearse});
    last_update_ = record_event(optimizer_.stream());
  }

  void load_state() {
    meter_.now("loading its weights");
    if (schedule_.resumed_from > 0) {
      assignment_.checkpoints->restore(schedule_.resumed_from, optimizer_.state());
    } else {
      const Buckets& scratch = optimizer_.gradients();
      initialize_weights(recipe_.drafter, scratch, recipe_.settings.seed);
      if (const auto& init = recipe_.settings.init) {  // which may be a variant's backbone alone
        read_drafter_weights(*init, read_drafter_config(*init, recipe_.target), scratch);
      }
      optimizer_.start_from(scratch);
    }
    optimizer_.publish();
  }

  Step train(int64_t number) {
    Step step{.number = number};
    StepOrder order{.learning_rate = schedule_.learning_rate(number), .average = schedule_.averages_after(number)};
    const std::vector<Job> jobs = own(schedule_.lessons(number));
    Slot* held = nullptr;
    for (const Job& job : jobs) {
      Slot& slot = receive();
      const Event begun = record_event(compute_);
      learner_.load_tables(slot.tables);
      order.tokens += slot.tokens;
      if (assignment_.take_turns && &job == &jobs.back()) held = &slot;
      if (!held) release(slot, compute_);
      assignment_.probe(Role::kDrafter, index_, job.index);
      learner_.learn(&job == &jobs.front(), hooks(&job == &jobs.back()));
      step.passes.emplace_back(begun, record_event(compute_));
      ++meter_.micro_batches;
    }
    if (jobs.empty()) contribute_nothing();
    meter_.now("updating with its peers");
    order.stop = workshop_.stop_wanted;
    step.update = optimizer_.step(order);
    if (held) release(*held, optimizer_.stream());
    return step;
  }

  BucketHooks hooks(bool last_of_step) {
    BucketHooks hooks{.need_weights = [this](int bucket) { optimizer_.await_weights(bucket); }};
    if (last_of_step) hooks.gradient_ready = [this](int bucket) { optimizer_.collect_gradient(bucket); };
    return hooks;
  }

  void contribute_nothing() {
    await_all_weights();
    for (int bucket = bucket_count() - 1; bucket >= 0; --bucket) {
      optimizer_.gradients()[bucket].zero_();
      optimizer_.collect_gradient(bucket);
    }
  }

  /// Every worker reads the same figures, so all decide alike whether to stop.
  void settle(const std::optional<Step>& step) {
    if (!step) return;
    const StepFigures figures = step->update.await();
    double busy = step->update.begun.seconds_until(step->update.done);
    for (const auto& [begun, done] : step->passes) busy += begun.seconds_until(done);
    meter_.busy_seconds += busy;
    const double seconds = std::exchange(last_update_, step->update.done).seconds_until(step->update.done);
    if (index_ == 0) report({step->number, figures, schedule_.learning_rate(step->number), seconds});
    if (step->saved) release_snapshot(step->number);

    stopping_ = stopping_ || figures.stop;
    skips_in_a_row_ = figures.skipped ? skips_in_a_row_ + 1 : 0;
    if (skips_in_a_row_ < kMostSkipsInARow || index_ != 0) return;
    workshop_.mail.push([number = step->number] {  // by mail, so that the steps before it are logged
      refuse("The loss or its gradient was not finite in ", kMostSkipsInARow, " steps in a row, up to step ", number,
             ". Those steps changed nothing, and the checkpoints are intact. Check the target's weights, or train "
             "with a lower --lr.");
    });
  }

  void report(StepReport report) {
    workshop_.mail.push([&workshop = workshop_, report]() mutable {
      report.workers = workshop.worker_reports();
      workshop.listener.on_step(report);
    });
  }

  void examine(int64_t step) {
    const std::vector<Job> jobs = schedule_.exams_after(step);
    if (jobs.empty()) return;
    settle(std::exchange(unsettled_, {}));
    await_all_weights();
    const Exam& exam = assignment_.exam;
    Exam::Sheet sheet = exam.blank_sheet();
    for (const Job& job : own(jobs)) {
      release(receive(), compute_);
      const double begun = now_seconds();
      exam.mark(job.index, guess_everywhere(exam.batches()[job.index]), sheet);
      meter_.busy_seconds += now_seconds() - begun;
    }
    sheet.counts = optimizer_.sum_over_workers(sheet.counts);
    if (index_ == 0) {
      workshop_.mail.push(
          [&listener = workshop_.listener, step, sheet] { listener.on_exam(step, Exam::result(sheet)); });
    }
    last_update_ = record_event(optimizer_.stream());
  }

  Tensor guess_everywhere(const PackedRows& rows) {
    const int64_t count = std::ssize(rows.candidates);
    Tensor guesses = at::empty({count, recipe_.drafter.drafts()}, at::kInt);
    for (int64_t first = 0; first < count; first += recipe_.anchors()) {
      meter_.now("evaluating");
      const int64_t size = std::min(recipe_.anchors(), count - first);
      load_anchors(rows, std::span(rows.candidates).subspan(first, size));
      guesses.narrow(0, first, size).copy_(learner_.guess().narrow(0, 0, size));
    }
    return guesses;
  }

  void load_anchors(const PackedRows& rows, std::span<const int32_t> anchors) {
    const BatchShape shape = workshop_.shapes.for_exam(rows, std::ssize(anchors));
    const BatchTables tables(at::empty({shape.buffer_size()}, at::kInt), shape);
    tables.fill(rows, anchors, recipe_.drafter.mask_token);
    learner_.load_tables(tables);  // pageable memory has been read when its copy returns
  }

  void save(int64_t step) {
    meter_.now("waiting for its last checkpoint to be written");
    saver_->snapshot(optimizer_.state(), optimizer_.stream());
    if (!unsettled_) return release_snapshot(step);
    unsettled_->saved = true;
  }

  /// By mail, behind the step's reports, so that no checkpoint is ever ahead of the log.
  void release_snapshot(int64_t step) {
    workshop_.mail.push([saver = saver_, step] { saver->release(step); });
  }

  Slot& receive() {
    meter_.now("waiting for a target's taps");
    Slot& slot = workshop_.conveyor.receive(index_, compute_);
    meter_.now("running the drafter");
    learner_.load_features(slot.features.narrow(0, 0, slot.tables.shape.tokens));
    return slot;
  }

  void release(Slot& slot, c10::Stream after) { workshop_.conveyor.release(index_, slot, after); }

  std::vector<Job> own(std::vector<Job> jobs) const {
    std::erase_if(jobs, [&](const Job& job) { return job.owner != peers_->rank(); });
    return jobs;
  }

  int bucket_count() const { return static_cast<int>(optimizer_.weights().size()); }
  void await_all_weights() const { optimizer_.await_weights(bucket_count() - 1); }

  PipelineState& workshop_;
  const PipelineInputs& assignment_;
  const Recipe& recipe_;
  const Schedule& schedule_;
  int64_t index_;  // within this process
  WorkerStatus& meter_;
  const DrafterSeat& seat_;
  CheckpointWriter* saver_;
  c10::Stream compute_;
  std::unique_ptr<Exchange> peers_;
  Optimizer optimizer_;
  DrafterPasses learner_;

  std::optional<Step> unsettled_;
  Event last_update_;
  int64_t skips_in_a_row_ = 0;
  bool stopping_ = false;
};

}  // namespace

void run_drafter_worker(PipelineState& workshop, int64_t index) {
  run_worker<DrafterWorker>(workshop, index, workshop.assignment.drafters[index].backend->device());
}

}  // namespace blockdraft
