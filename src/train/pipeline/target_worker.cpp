// Packs batches, has the feature source compute their features, and sends those to the drafter workers.
#include <ranges>
#include <thread>

#include <ATen/ops/empty.h>

#include "train/pipeline/faulty_rows.h"
#include "train/pipeline/pipeline_state.h"

namespace blockdraft {
namespace {

constexpr std::chrono::microseconds kClaimInterval{200};
constexpr int32_t kTokensNamed = 48;

std::vector<ops::SharedBackend> later_stages_of(const ops::Backend& backend, const Cuts& cuts) {
  std::vector<ops::SharedBackend> later;
  if (const auto cut = cuts.find(&backend); cut != cuts.end()) {
    std::ranges::transform(cut->second | std::views::drop(1), std::back_inserter(later), &StageSpec::backend);
  }
  return later;
}

/// A worker has a stream of its own on every device that its passes go through.
std::vector<c10::Stream> streams_beside(at::Device first, const std::vector<ops::SharedBackend>& later_stages) {
  std::vector<at::Device> devices;
  std::ranges::transform(later_stages, std::back_inserter(devices), &ops::Backend::device);
  std::erase(devices, first);
  return new_streams(devices);
}

class TargetWorker {
 public:
  TargetWorker(PipelineState& state, int64_t index)
      : state_(state),
        inputs_(state.inputs),
        index_(index),
        status_(state.statuses[index]),
        backend_(*inputs_.targets[index]),
        later_stages_(later_stages_of(backend_, inputs_.cuts)),
        later_streams_(streams_beside(backend_.device(), later_stages_)),
        compute_(current_stream(backend_.device())),
        outbound_(new_stream(backend_.device())),
        producer_(inputs_.source.producer(backend_, state.capacity, ops::dtype_of(inputs_.plan.precision))) {
    if (std::ranges::any_of(inputs_.drafters, [&](const auto& drafter) { return is_remote(drafter->device()); })) {
      outgoing_ = at::empty({state.capacity.tokens, inputs_.config.feature_width()},
                            backend_.tensor_options().dtype(ops::dtype_of(inputs_.plan.precision)));
    }
  }

  void run() {
    const RunConfig& config = inputs_.config;
    const auto run_on_padding = [&](const BatchShape& shape) {
      if (shape.tokens <= config.batch_tokens) {
        producer_->produce(blank_tables(shape), {});
      } else {  // a row's last part takes the most memory
        producer_->produce_part({std::vector<int32_t>(config.batch_tokens), config.long_row - config.batch_tokens});
      }
    };
    const auto capture = [&](const BatchShape& shape, GraphPool pool) { producer_->capture(shape, pool); };
    state_.warm_up_and_start(
        status_, backend_,
        {.shapes = state_.shapes.lengths(), .run = run_on_padding, .capture = capture, .later_stages = later_stages_});

    // One task waits on the device behind the one that runs: the device never idles, and a slow one claims no more.
    // A cut target has its other workers for that.
    std::optional<Pass> running;
    while (true) {
      const auto claim = running ? claim_during(*running) : wait_for_claim();
      if (!claim && !running) break;
      // Enqueuing a long row takes about as long as running it, which the pass before must not wait for.
      if (running && claim && claim->buffer.is_for_long_rows) hand_over(*std::exchange(running, {}));
      std::optional<Pass> next = claim ? std::optional(begin(claim->task, claim->buffer)) : std::nullopt;
      if (running) hand_over(std::move(*running));
      running = std::move(next);
      if (running && !later_stages_.empty()) hand_over(*std::exchange(running, {}));
    }
    status_.set_activity("done");
  }

 private:
  struct Pass {
    Task task;
    FeatureBuffer* buffer = nullptr;
    MicroBatch batch;
    Event begun;
    Event done;
    Event summed;  // the buffer is full, and has its sum
  };

  std::optional<FeatureQueue::Claim> wait_for_claim() {
    status_.set_activity("waiting for a drafter to take its last taps");
    return state_.feature_queue.claim();
  }

  /// It gives up when the pass ends, since the next buffer may come free only once that pass is handed over.
  std::optional<FeatureQueue::Claim> claim_during(const Pass& pass) {
    for (; !pass.summed.has_passed(); std::this_thread::sleep_for(kClaimInterval)) {
      if (auto claim = state_.feature_queue.try_claim()) return claim;
    }
    return {};
  }

  Pass begin(const Task& task, FeatureBuffer& buffer) {
    status_.set_activity("running the target");
    Pass pass{.task = task, .buffer = &buffer, .begun = record_event(compute_)};
    const bool trains = task.kind == Task::kTrain;
    pass.batch =
        trains ? inputs_.data.micro_batch(task.index) : MicroBatch{.rows = inputs_.evaluation.rows_of(task.index)};
    buffer.tables = {buffer.table_storage, trains ? state_.shapes.for_training(pass.batch)
                                                  : state_.shapes.for_evaluation(pass.batch.rows, 0)};
    buffer.tokens = std::ssize(pass.batch.unseen) + pass.batch.seen_tokens();
    buffer.left_out.clear();
    if (trains) inputs_.probes.on_micro_batch(Role::kTarget, index_, task.index);

    pass.summed = fill(buffer, pass.batch, trains ? std::optional(inputs_.data.group_of(task.index)) : std::nullopt);
    status_.micro_batches += trains ? 1 : 0;
    pass.done = record_event(compute_);
    return pass;
  }

  /// Returns the event at which the buffer is full and has its sum.
  Event fill(FeatureBuffer& buffer, const MicroBatch& batch, std::optional<int64_t> group) {
    buffer.tables.fill(batch.rows, batch.anchors, inputs_.config.drafter.mask_token);
    buffer.branches = batch.branches;
    const bool fits_one_pass =
        batch.unseen.empty() && batch.branches.empty() && std::ssize(batch.rows.tokens) <= inputs_.config.batch_tokens;
    const Event full =
        fits_one_pass ? send(producer_->produce(buffer.tables, group), buffer, 0) : send_in_parts(batch, buffer);
    const Event summed = buffer.sum_up(full);
    producer_->after_send();
    return summed;
  }

  Event send_in_parts(const MicroBatch& batch, const FeatureBuffer& buffer) {
    const auto unseen = std::ssize(batch.unseen);
    Event sent;
    // The features of `whole` go to the buffer from token `place` on. Those whose place would be negative are unseen.
    const auto run = [&](const RowPart& whole, int64_t place) {
      for (int64_t done = 0, size = 0; done < std::ssize(whole.tokens); done += size, place += size) {
        status_.set_activity("running the target on a long row");
        size = std::min(inputs_.config.batch_tokens, std::ssize(whole.tokens) - done);
        const Tensor features =
            producer_->produce_part({whole.tokens.subspan(done, size), whole.start + done, whole.fork});
        if (place + size > 0)
          sent = send(features.slice(0, std::max<int64_t>(-place, 0)), buffer, std::max<int64_t>(place, 0));
      }
    };
    std::vector<int32_t> trunk = batch.unseen;
    trunk.insert(trunk.end(), batch.rows.tokens.begin(), batch.rows.tokens.end());
    int64_t reached = 0;
    const auto run_trunk_to = [&](int64_t end) {
      run({Tokens(trunk).subspan(reached, end - reached), reached}, reached - unseen);
      reached = end;
    };
    for (const Branch& branch : batch.branches | std::views::reverse) {
      run_trunk_to(unseen + branch.fork);
      run({branch.own_tokens(), reached, reached}, branch.place);
    }
    run_trunk_to(std::ssize(trunk));

    const c10::StreamGuard guard(buffer.inbound);
    sent.block(buffer.inbound);
    buffer.filled_features().slice(0, batch.seen_tokens()).zero_();  // the padding
    return record_event(buffer.inbound);
  }

  void hand_over(Pass pass) {
    pass.done.synchronize();
    pass.summed.synchronize();
    status_.busy_seconds += pass.begun.seconds_until(pass.done);
    if (!std::isfinite(pass.buffer->sum.item<double>())) leave_out_faulty_rows(pass);
    pass.buffer->filled.push(pass.summed);
  }

  void leave_out_faulty_rows(Pass& pass) {
    FeatureBuffer& buffer = *pass.buffer;
    const auto finite_tokens = [&](const MicroBatch& batch) {
      status_.set_activity("looking for a row that is not finite");
      fill(buffer, batch, {}).synchronize();
      const Tensor finite = buffer.filled_features().sum(1).isfinite().cpu();
      return std::vector<bool>(finite.const_data_ptr<bool>(), finite.const_data_ptr<bool>() + finite.numel());
    };
    const auto report = [&](int64_t row) {
      state_.post([name = describe(pass.task, row)](CallerState& caller) { caller.callbacks.on_row_left_out(name); });
    };
    if (pass.batch.branches.empty()) {
      const PackedRows& rows = pass.batch.rows;
      const auto unseen = std::ssize(pass.batch.unseen);
      for (const int64_t row : blank_faulty_rows(pass.batch, finite_tokens)) {
        buffer.tokens -= unseen + rows.bounds[row + 1] - rows.bounds[row];
        buffer.left_out.push_back(rows.bounds[row]);
        report(row);
      }
    } else {
      const FaultyTurns faulty = blank_faulty_turns(pass.batch, finite_tokens(pass.batch));
      buffer.tokens -= faulty.tokens;
      std::ranges::for_each(faulty.turns, report);
    }
    pass.summed = fill(buffer, pass.batch, {});
    pass.summed.synchronize();  // the tables have been read by then
  }

  std::string describe(const Task& task, int64_t row) const {
    if (task.kind == Task::kTrain) return inputs_.data.describe(task.index, row);
    const PackedRows& rows = inputs_.evaluation.rows_of(task.index);
    const auto first = rows.tokens.begin() + rows.bounds[row];
    const std::vector start(first, first + std::min(rows.bounds[row + 1] - rows.bounds[row], kTokensNamed));
    return concat("The evaluated row that begins with the tokens ", join(start));
  }

  bool is_remote(at::Device device) const {
    return device != backend_.device() || state_.stages(backend_.device(), device);
  }

  /// Returns the event at which the buffer has them, from token `first` on. A copy to another device leaves from
  /// `outgoing_`, on a stream of its own, so the next pass need not wait for it.
  Event send(const Tensor& features, const FeatureBuffer& buffer, int64_t first) {
    const Tensor destination = buffer.features.narrow(0, first, features.size(0));
    const auto used = [&](const Tensor& rows) { return rows.narrow(0, 0, features.size(0)); };
    const auto from_host = [&](const Tensor& on_host) {
      copy_on(buffer.inbound, destination, on_host);
      return record_event(buffer.inbound);
    };
    if (features.device() != backend_.device()) return from_host(features);
    if (!is_remote(buffer.features.device())) {
      copy_on(compute_, destination, features);
      return record_event(compute_);
    }
    record_event(outbound_).block(compute_);
    copy_on(compute_, used(outgoing_), features);
    record_event(compute_).block(outbound_);
    if (!state_.stages(backend_.device(), buffer.features.device())) {
      copy_on(outbound_, destination, used(outgoing_));
      return record_event(outbound_);
    }
    record_event(buffer.inbound).block(outbound_);  // the part before has left the staging buffer
    copy_on(outbound_, used(buffer.staging), used(outgoing_));
    record_event(outbound_).block(buffer.inbound);
    return from_host(used(buffer.staging));
  }

  PipelineState& state_;
  const PipelineInputs& inputs_;
  int64_t index_;
  WorkerStatus& status_;
  const ops::Backend& backend_;
  std::vector<ops::SharedBackend> later_stages_;  // of a cut target
  c10::MultiStreamGuard later_streams_;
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
