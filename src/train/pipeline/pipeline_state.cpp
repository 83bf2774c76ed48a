#include "train/pipeline/pipeline_state.h"

#include <ATen/ops/empty.h>

namespace blockdraft {
namespace {

constexpr size_t kMailCapacity = 64;

BatchShape capacity_of(const PipelineInputs& assignment) {
  int64_t rows = assignment.data.counts().most_rows_in_a_batch;
  for (const PackedRows& batch : assignment.exam.batches()) rows = std::max(rows, batch.rows());
  const Recipe& recipe = assignment.recipe;
  return {recipe.settings.batch_tokens, rows, recipe.anchors(), recipe.drafter.block_size, recipe.drafter.shifted()};
}

bool has_fixed_shapes(const PipelineInputs& assignment) {
  const auto on_gpu = [](const DevicePlan& each) { return each.device.is_cuda(); };
  return assignment.fixed_shapes || std::ranges::any_of(assignment.plan.devices, on_gpu);
}

size_t worker_count(const PipelineInputs& assignment) { return assignment.targets.size() + assignment.drafters.size(); }

}  // namespace

PipelineState::PipelineState(const PipelineInputs& assignment, const PipelineCallbacks& listener, const std::stop_token& stop)
    : assignment(assignment),
      listener(listener),
      schedule{.settings = assignment.recipe.settings,
               .resumed_from = assignment.resumed_from,
               .last_exam = assignment.last_exam,
               .drafters = assignment.cluster.size * std::ssize(assignment.drafters),
               .exam_batches = assignment.exam.held_out_batches(),
               .final_exam_batches = std::ssize(assignment.exam.batches())},
      capacity(capacity_of(assignment)),
      shapes(assignment.recipe, assignment.plan, assignment.data, capacity, has_fixed_shapes(assignment)),
      conveyor(schedule, assignment.cluster.rank, stop),
      drafter_group(std::ssize(assignment.drafters), stop),
      mail(kMailCapacity, stop),
      between_stages_(worker_count(assignment), stop),
      start_gate_(worker_count(assignment) + 1, stop) {
  for (const TargetSeat& seat : assignment.targets) meters.emplace_back(Role::kTarget, seat.backend->device());
  for (const DrafterSeat& seat : assignment.drafters) meters.emplace_back(Role::kDrafter, seat.backend->device());
  for (const DrafterSeat& seat : assignment.drafters) {
    furnish_lane(*seat.backend);
    if (assignment.checkpoints) savers.emplace_back(*assignment.checkpoints, schedule.settings.keep_checkpoints, stop);
  }
  for (const WorkerStatus& meter : meters) synchronize_device(meter.device);  // the weights were loaded on other streams
}

void PipelineState::furnish_lane(const ops::Backend& backend) {
  const at::Device device = backend.device();
  const std::array shape{capacity.tokens, assignment.recipe.readout_width()};
  const bool staged = std::ranges::any_of(
      assignment.targets, [&](const TargetSeat& target) { return stages(target.backend->device(), device); });
  for (Slot& slot : conveyor.add_lane(device, assignment.take_turns ? 1 : assignment.plan.slots)) {
    slot.features = at::empty(shape, backend.tensor_options());
    slot.table_storage = host_buffer({capacity.buffer_size()}, at::kInt, device);
    if (staged) slot.staging = host_buffer(shape, backend.dtype(), device);
  }
}

bool PipelineState::stages(at::Device from, at::Device to) const {
  return schedule.settings.host_staging || !has_peer_access(from, to);
}

void PipelineState::pass_start_gate(WorkerStatus& meter, const ops::Backend& backend, const WarmUp& warm_up) {
  const auto at_each_shape = [&](const char* activity, const std::function<void(const BatchShape&)>& action) {
    const size_t count = meter.device.is_cpu() ? 1 : warm_up.shapes.size();  // the CPU tunes and captures nothing
    for (const BatchShape& shape : std::span(warm_up.shapes).last(count)) {
      meter.now(activity);
      action(shape);
    }
  };
  meter.now("waiting to warm up");
  between_stages_.arrive_and_wait();
  {
    // Alone, because other work would mislead the tuner, and freeing memory would break another's capture.
    const std::scoped_lock alone(turn);
    at_each_shape("warming up", warm_up.run);
    synchronize_device(meter.device);
    release_cached_memory(meter.device);
    if (schedule.settings.graphs && backend.all_fused()) {
      const GraphPool pool = new_graph_pool(meter.device);
      at_each_shape("capturing its graphs", [&](const BatchShape& shape) { warm_up.capture(shape, pool); });
    } else {
      all_captured_ = false;
    }
  }
  between_stages_.arrive_and_wait();
  at_each_shape("rehearsing a step", warm_up.run);
  warm_up.rehearse();
  synchronize_device(meter.device);
  meter.now("waiting at the start gate");
  between_stages_.arrive_and_wait();
  if (&meter == &meters.front()) {
    mail.push([this] {
      outcome.used_graphs = all_captured_;
      outcome.shapes = std::ssize(shapes.all());
      listener.on_ready();
      started_at_ = now_seconds();
      start_gate_.arrive_and_wait();
    });
  }
  start_gate_.arrive_and_wait();
}

std::vector<WorkerReport> PipelineState::worker_reports() const {
  const double elapsed = now_seconds() - started_at_;
  std::vector<WorkerReport> reports;
  for (const WorkerStatus& meter : meters) {
    const double busy = std::min(meter.busy_seconds.load(), elapsed);
    reports.push_back({meter.role, meter.device.str(), meter.micro_batches, busy, elapsed - busy});
  }
  return reports;
}

}  // namespace blockdraft
