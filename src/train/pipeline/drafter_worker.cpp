// Trains on its share of each step's micro-batches, and updates, evaluates and saves in step with its peers.
#include <ATen/ops/empty.h>
#include <ATen/ops/tensor.h>

#include "drafter/io/layout.h"
#include "train/pipeline/drafter_passes.h"
#include "train/pipeline/pipeline_state.h"

namespace blockdraft {
namespace {

constexpr int64_t kMostSkipsInARow = 10;

class DrafterWorker {
 public:
  DrafterWorker(PipelineState& state, int64_t index)
      : state_(state),
        inputs_(state.inputs),
        config_(inputs_.config),
        schedule_(state.schedule),
        index_(index),
        status_(state.statuses[inputs_.targets.size() + index]),
        backend_(inputs_.drafters[index]),
        writer_(state.checkpoint_writers.empty() ? nullptr : &state.checkpoint_writers[index]),
        compute_(current_stream(status_.device)),
        peers_(inputs_.cluster.process_group.empty() ? state.drafter_group.join(index, status_.device)
                                                     : join_process_group(inputs_.cluster.process_group)),
        optimizer_(config_, *backend_, *peers_),
        passes_(config_, inputs_.plan, state.capacity,
                Drafter(config_.drafter, backend_, inputs_.source.vocabulary(*backend_), optimizer_.weights()),
                optimizer_, inputs_.feature_scales) {}

  void run() {
    set_up();
    int64_t step = schedule_.resumed_from;
    const bool beats_all = evaluate(step);
    save(step, /*as_checkpoint=*/false, beats_all);
    // A step's figures are read only once the next is enqueued, so the device never waits for the host.
    while (step < schedule_.steps() && !ending()) {
      ++step;
      report_step(std::exchange(unreported_, train(step)));
      const bool is_best = (!stopping_ || step == schedule_.steps()) && evaluate(step);
      save(step, ending() || schedule_.saves_after(step), is_best);
    }
    report_step(std::exchange(unreported_, {}));
    status_.set_activity("saving");
    if (writer_) writer_->await_written();
    status_.set_activity("done");
    state_.post([step, out_of_patience = gains_.exhausts(inputs_.patience),
                 weights = index_ == 0 ? optimizer_.weights() : Buckets()](CallerState& caller) {
      caller.result.last_step = step;
      caller.result.out_of_patience = out_of_patience;
      if (!weights.empty()) caller.result.weights = weights;
      ++caller.drafters_done;
    });
  }

 private:
  struct Step {
    int64_t number = 0;
    PendingStep update;
    std::vector<std::pair<Event, Event>> passes;
    std::optional<Saving> saving;
  };

  /// Every worker sees the same figures and evaluations, so all end after the same step.
  bool ending() const { return stopping_ || gains_.exhausts(inputs_.patience); }

  void set_up() {
    load_state();
    if (writer_) writer_->allocate(optimizer_.state(), status_.device);
    const auto passes = [&](const BatchShape& shape) {
      return DrafterPasses::Passes{
          .shape = shape,
          .accumulates = config_.accumulate > schedule_.drafters,
          .evaluates = inputs_.evaluation.batches() > 0 && shape == state_.shapes.for_evaluation({}, 0)};
    };
    const auto run = [&](const BatchShape& shape) {
      if (shape.tokens <= config_.batch_tokens) return passes_.run_each(passes(shape));
      passes_.load_features(state_.feature_queue.last_buffer(index_).features.zero_(), /*in_place=*/true);
      passes_.load_tables(blank_tables(shape));
      passes_.forward_backward(/*first_of_step=*/true, {});
    };
    const auto capture = [&](const BatchShape& shape, GraphPool pool) { passes_.capture(passes(shape), pool); };
    const auto dry_step = [&] {  // with no label, so it changes nothing
      passes_.forward_backward(/*first_of_step=*/true, hooks(/*last_of_step=*/true));
      optimizer_.step({}).await();
      sum_over_workers(RoundCounts(config_.drafter.drafts()));
    };
    await_all_weights();
    state_.warm_up_and_start(status_, *backend_, {state_.shapes.all(), run, capture, dry_step});
    last_update_ = record_event(optimizer_.stream());
  }

  void load_state() {
    status_.set_activity("loading its weights");
    if (schedule_.resumed_from > 0) {
      inputs_.checkpoints->restore(schedule_.resumed_from, optimizer_.state());
    } else {
      const Buckets& scratch = optimizer_.gradients();
      initialize_weights(config_.drafter, scratch, config_.seed);
      if (!config_.init.empty()) {  // which may be a variant's backbone alone
        read_initial_weights(config_.init, config_.target, scratch);
        inputs_.feature_scales.unfold_from(config_.drafter, scratch);
      }
      optimizer_.start_from(scratch);
    }
    optimizer_.publish();
  }

  Step train(int64_t number) {
    Step step{.number = number};
    StepInputs update{.learning_rate = schedule_.learning_rate(number), .average = schedule_.averages_after(number)};
    const std::vector<Task> tasks = own(schedule_.training_tasks(number));
    FeatureBuffer* held = nullptr;
    for (const Task& task : tasks) {
      FeatureBuffer& buffer = receive();
      const Event begun = record_event(compute_);
      passes_.load_tables(buffer.tables);
      update.tokens += buffer.tokens;
      if (inputs_.probes.take_turns && &task == &tasks.back()) held = &buffer;
      const bool is_read_in_place = buffer.is_for_long_rows;
      const std::vector<Branch> branches = std::exchange(buffer.branches, {});
      if (!held && !is_read_in_place) release(buffer, compute_);
      inputs_.probes.on_micro_batch(Role::kDrafter, index_, task.index);
      passes_.forward_backward(&task == &tasks.front(), hooks(&task == &tasks.back() && branches.empty()));
      train_branches(branches, &task == &tasks.back());
      if (!held && is_read_in_place) release(buffer, compute_);
      step.passes.emplace_back(begun, record_event(compute_));
      ++status_.micro_batches;
    }
    if (tasks.empty()) contribute_nothing();
    status_.set_activity("updating with its peers");
    update.stop = state_.stop_wanted;
    step.update = optimizer_.step(update);
    if (held) release(*held, optimizer_.stream());
    return step;
  }

  /// Each turn's features overwrite those of the later turns, which have been trained on.
  void train_branches(const std::vector<Branch>& branches, bool last_of_step) {
    for (const Branch& branch : branches) {
      status_.set_activity("running the drafter on an earlier turn");
      passes_.move_features(branch.place, branch.fork, std::ssize(branch.own_tokens()));
      load_anchors(branch.row, branch.anchors,
                   config_.long_shape(std::ssize(branch.row.tokens), std::ssize(branch.anchors)));
      passes_.forward_backward(/*first_of_step=*/false, hooks(last_of_step && &branch == &branches.back()));
    }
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
  void report_step(const std::optional<Step>& step) {
    if (!step) return;
    const StepFigures figures = step->update.await();
    double busy = step->update.begun.seconds_until(step->update.done);
    for (const auto& [begun, done] : step->passes) busy += begun.seconds_until(done);
    status_.busy_seconds += busy;
    const double seconds = std::exchange(last_update_, step->update.done).seconds_until(step->update.done);
    if (index_ == 0) post_report({step->number, figures, schedule_.learning_rate(step->number), seconds});
    if (step->saving) release_snapshot(*step->saving);

    stopping_ = stopping_ || figures.stop;
    skips_in_a_row_ = figures.skipped || figures.tokens == 0 ? skips_in_a_row_ + 1 : 0;
    if (skips_in_a_row_ < kMostSkipsInARow || index_ != 0) return;
    state_.post([number = step->number](CallerState& /*caller*/) {  // posted, so that the steps before it are logged
      refuse("The target's states, the loss or its gradient were not finite in ", kMostSkipsInARow,
             " steps in a row, up to step ", number,
             ". The checkpoints are intact. Check the target's weights, or train with a lower --lr.");
    });
  }

  void post_report(StepReport report) {
    state_.post([&state = state_, report](CallerState& caller) mutable {
      report.workers = state.worker_reports(caller.started_at);
      caller.callbacks.on_step(report);
    });
  }

  /// Returns whether an evaluation was due, and beat all before it.
  bool evaluate(int64_t step) {
    const std::vector<Task> tasks = schedule_.evaluation_tasks_after(step);
    if (tasks.empty()) return false;
    report_step(std::exchange(unreported_, {}));
    await_all_weights();
    const RoundCounts none(config_.drafter.drafts());
    EvalResult result{none, none};
    for (const Task& task : own(tasks)) {
      FeatureBuffer& buffer = receive();
      const double begun = now_seconds();
      replay(task.index, buffer.left_out, result);
      release(buffer, compute_);
      status_.busy_seconds += now_seconds() - begun;
    }
    result.held_out = sum_over_workers(result.held_out);
    result.training = sum_over_workers(result.training);
    if (index_ == 0) state_.post([step, result](CallerState& caller) { caller.callbacks.on_evaluation(step, result); });
    last_update_ = record_event(optimizer_.stream());
    const double score = result.counts().acceptance_length();
    gains_.add(score);
    return score > std::exchange(score_to_beat_, std::max(score_to_beat_, score));
  }

  /// Adds the rounds of an evaluation batch whose features are loaded.
  void replay(int64_t batch, std::span<const int32_t> left_out, EvalResult& result) {
    const EvalData& data = inputs_.evaluation;
    const EvalSet& set = data.set_of(batch);
    const int64_t index = data.index_in_set(batch);
    for (const ReplyRounds& reply : set.replay(index, accepted_at_every_anchor(data.rows_of(batch)), left_out)) {
      (data.is_held_out(batch) ? result.held_out : result.training).add(reply.rounds);
      if (result.sample.is_null() && left_out.empty()) result.sample = set.describe_first_reply(index, reply.rounds);
    }
  }

  Tensor accepted_at_every_anchor(const PackedRows& rows) {
    const int64_t count = std::ssize(rows.candidates);
    Tensor accepted = at::empty({count}, at::kInt);
    for (int64_t first = 0; first < count; first += config_.anchors) {
      status_.set_activity("evaluating");
      const int64_t size = std::min(config_.anchors, count - first);
      load_anchors(rows, std::span(rows.candidates).subspan(first, size), state_.shapes.for_evaluation(rows, size));
      accepted.narrow(0, first, size).copy_(passes_.count_accepted().narrow(0, 0, size));
    }
    return accepted;
  }

  RoundCounts sum_over_workers(const RoundCounts& counts) {
    const Tensor sums = optimizer_.sum_over_workers(at::tensor(counts.by_length())).to(at::kLong);
    return RoundCounts(std::vector(sums.const_data_ptr<int64_t>(), sums.const_data_ptr<int64_t>() + sums.numel()));
  }

  void load_anchors(const PackedRows& rows, std::span<const int32_t> anchors, const BatchShape& shape) {
    const BatchTables tables(at::empty({shape.buffer_size()}, at::kInt), shape);
    tables.fill(rows, anchors, config_.drafter.mask_token);
    passes_.load_tables(tables);  // pageable memory has been read when its copy returns
  }

  void save(int64_t step, bool as_checkpoint, bool is_best) {
    const Saving saving{step, as_checkpoint, schedule_.last_before_decay(), is_best ? inputs_.best_states : nullptr};
    if (!writer_ || !(saving.as_checkpoint || saving.best_states)) return;
    status_.set_activity("waiting for its last checkpoint to be written");
    writer_->snapshot(optimizer_.state(), optimizer_.stream());
    if (!unreported_) return release_snapshot(saving);
    unreported_->saving = saving;
  }

  /// Posted behind the step's reports, so that no checkpoint is ever ahead of the log.
  void release_snapshot(const Saving& saving) {
    state_.post([writer = writer_, saving](CallerState& /*caller*/) { writer->release(saving); });
  }

  FeatureBuffer& receive() {
    status_.set_activity("waiting for a target's taps");
    FeatureBuffer& buffer = state_.feature_queue.receive(index_, compute_);
    status_.set_activity("running the drafter");
    const Tensor features = buffer.filled_features();
    passes_.load_features(features, /*in_place=*/!buffer.branches.empty() || features.size(0) > config_.batch_tokens);
    return buffer;
  }

  void release(FeatureBuffer& buffer, c10::Stream after) { state_.feature_queue.release(index_, buffer, after); }

  std::vector<Task> own(std::vector<Task> tasks) const {
    std::erase_if(tasks, [&](const Task& task) { return task.owner != peers_->rank(); });
    return tasks;
  }

  int bucket_count() const { return static_cast<int>(optimizer_.weights().size()); }
  void await_all_weights() const { optimizer_.await_weights(bucket_count() - 1); }

  PipelineState& state_;
  const PipelineInputs& inputs_;
  const RunConfig& config_;
  const Schedule& schedule_;
  int64_t index_;  // within this process
  WorkerStatus& status_;
  const ops::SharedBackend& backend_;
  CheckpointWriter* writer_;
  c10::Stream compute_;
  std::unique_ptr<Exchange> peers_;
  Optimizer optimizer_;
  DrafterPasses passes_;

  std::optional<Step> unreported_;
  Event last_update_;
  int64_t skips_in_a_row_ = 0;
  bool stopping_ = false;
  Gains gains_ = inputs_.gains;
  double score_to_beat_ = inputs_.score_to_beat;
};

}  // namespace

void run_drafter_worker(PipelineState& state, int64_t index) {
  run_worker<DrafterWorker>(state, index, state.inputs.drafters[index]->device());
}

}  // namespace blockdraft
