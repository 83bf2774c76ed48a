#include "train/pipeline/start_up.h"

#include "base/transfer.h"

namespace blockdraft {

void StartUp::warm_up(WorkerStatus& status, const ops::Backend& backend, const WarmUp& work,
                      const std::optional<BatchShape>& long_shape) {
  const at::Device device = backend.device();
  const auto at_each_shape = [&](const char* activity, const std::function<void(const BatchShape&)>& action) {
    const size_t count = device.is_cpu() ? 1 : work.shapes.size();  // the CPU tunes and captures nothing
    for (const BatchShape& shape : std::span(work.shapes).last(count)) {
      status.set_activity(activity);
      action(shape);
    }
  };
  const auto run_all = [&](const char* activity) {
    if (long_shape && !device.is_cpu()) work.run(*long_shape);
    at_each_shape(activity, work.run);
  };
  status.set_activity("waiting to warm up");
  between_stages_.arrive_and_wait();
  {
    // Alone, because other work would mislead the tuner, and freeing memory would break another's capture.
    const std::scoped_lock alone(exclusive_);
    bool in_later_stages = false;
    const auto run = [&] { in_later_stages = runs_capturable(work.later_stages, [&] { run_all("warming up"); }); };
    const bool capturable = backend.runs_capturable(run) && in_later_stages;
    synchronize_device(device);
    release_cached_memory(device);
    if (graphs_ && capturable) {
      const GraphPool pool = new_graph_pool(device);
      at_each_shape("capturing its graphs", [&](const BatchShape& shape) { work.capture(shape, pool); });
    } else {
      all_captured_ = false;
    }
  }
  between_stages_.arrive_and_wait();
  run_all("running a step on no data");
  work.dry_step();
  synchronize_device(device);
  status.set_activity("waiting for the others to start");
  between_stages_.arrive_and_wait();
}

}  // namespace blockdraft
