#include "train/pipeline/pipeline_state.h"

#include <ATen/ops/empty.h>

namespace blockdraft {
namespace {

constexpr size_t kMostMessages = 64;

BatchShape capacity_of(const PipelineInputs& inputs) {
  int64_t rows = inputs.data.counts().most_rows_in_a_batch;
  for (int64_t batch = 0; batch < inputs.evaluation.batches(); ++batch) {
    rows = std::max(rows, inputs.evaluation.rows_of(batch).rows());
  }
  const RunConfig& config = inputs.config;
  return {config.batch_tokens, rows, config.anchors, config.drafter.block_size, config.drafter.shifted()};
}

bool is_long(const PipelineInputs& inputs, const Task& task) {
  if (task.kind == Task::kTrain) return inputs.data.is_long(task.index);
  return std::ssize(inputs.evaluation.rows_of(task.index).tokens) > inputs.config.batch_tokens;
}

bool has_fixed_shapes(const PipelineInputs& inputs) {
  const auto on_gpu = [](const DevicePlan& each) { return each.device.is_cuda(); };
  return inputs.probes.fixed_shapes || std::ranges::any_of(inputs.plan.devices, on_gpu);
}

/// Features, gradients and weights all go to drafter workers. A cut target tries its own links as it loads, and they
/// are tried again here for the warning.
PeerLinks checked_links(const PipelineInputs& inputs) {
  std::vector<at::Device> sources;
  std::ranges::transform(inputs.plan.devices, std::back_inserter(sources), &DevicePlan::device);
  std::vector<at::Device> destinations = inputs.plan.drafter_devices;
  for (const CutTarget& cut : inputs.plan.cut_targets) std::ranges::copy(cut.devices, std::back_inserter(destinations));
  return {sources, destinations, inputs.config.pipeline.host_staging};
}

}  // namespace

PipelineState::PipelineState(const PipelineInputs& inputs, const std::stop_token& stop)
    : inputs(inputs),
      schedule(inputs.schedule()),
      capacity(capacity_of(inputs)),
      shapes(inputs.config, inputs.plan, inputs.data, capacity, has_fixed_shapes(inputs)),
      links(checked_links(inputs)),
      start_up(inputs.targets.size() + inputs.drafters.size(), inputs.config.pipeline.graphs, stop),
      feature_queue(schedule, inputs.cluster.rank, std::bind_front(is_long, std::cref(inputs)), stop),
      drafter_group(std::ssize(inputs.drafters), stop, links),
      messages_(kMostMessages, stop) {
  for (const ops::SharedBackend& backend : inputs.targets) statuses.emplace_back(Role::kTarget, backend->device());
  for (const ops::SharedBackend& backend : inputs.drafters) {
    statuses.emplace_back(Role::kDrafter, backend->device());
    allocate_feature_buffers(*backend);
    if (inputs.checkpoints) {
      checkpoint_writers.emplace_back(*inputs.checkpoints, inputs.config.pipeline.keep_checkpoints, stop);
    }
  }
  for (const WorkerStatus& status : statuses) synchronize_device(status.device);  // other streams loaded the weights
  if (const std::optional<std::string> warning = links.warning()) {
    post([warning](CallerState& caller) { caller.callbacks.on_warning(*warning); });
  }
}

void PipelineState::allocate_feature_buffers(const ops::Backend& drafter) {
  const at::Device device = drafter.device();
  const std::array shape{capacity.tokens, inputs.config.feature_width()};
  const bool staged = std::ranges::any_of(
      inputs.targets, [&](const ops::SharedBackend& target) { return stages(target->device(), device); });
  const int64_t buffers = inputs.probes.take_turns ? 1 : inputs.plan.feature_buffers;
  for (FeatureBuffer& buffer : feature_queue.add_drafter(device, buffers, inputs.plan.long_buffers)) {
    const BatchShape largest = buffer.is_for_long_rows ? inputs.config.long_shape() : capacity;
    buffer.features = at::empty({largest.tokens, shape[1]}, drafter.tensor_options());
    buffer.table_storage = host_buffer({std::max(largest.buffer_size(), capacity.buffer_size())}, at::kInt, device);
    buffer.sum = host_buffer({}, drafter.dtype(), device);
    if (staged) buffer.staging = host_buffer(shape, drafter.dtype(), device);
    const c10::StreamGuard guard(buffer.inbound);
    buffer.device_sum = buffer.features.new_empty({});
  }
}

void PipelineState::warm_up_and_start(WorkerStatus& status, const ops::Backend& backend, const WarmUp& work) {
  start_up.warm_up(status, backend, work,
                   inputs.config.long_row > 0 ? std::optional(inputs.config.long_shape()) : std::nullopt);
  if (&status == &statuses.front()) {
    post([this](CallerState& caller) {
      caller.result.used_graphs = start_up.all_captured();
      caller.result.shapes = std::ssize(shapes.all());
      caller.callbacks.on_ready();
      caller.started_at = now_seconds();
      start_up.await_start();
    });
  }
  start_up.await_start();
}

bool PipelineState::stages(at::Device from, at::Device to) const { return links.stages(from, to); }

std::vector<WorkerReport> PipelineState::worker_reports(double started_at) const {
  const double elapsed = now_seconds() - started_at;
  std::vector<WorkerReport> reports;
  for (const WorkerStatus& status : statuses) {
    const double busy = std::min(status.busy_seconds.load(), elapsed);
    reports.push_back({status.role, status.device.str(), status.micro_batches, busy, elapsed - busy});
  }
  return reports;
}

}  // namespace blockdraft
