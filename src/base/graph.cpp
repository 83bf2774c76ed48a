#include "base/graph.h"

#include <c10/util/Exception.h>
#ifdef BLOCKDRAFT_CUDA
#include <ATen/cuda/CUDAGraph.h>
#include <c10/cuda/CUDAGuard.h>
#endif

namespace blockdraft {

#ifdef BLOCKDRAFT_CUDA

GraphPool new_graph_pool(c10::Device device) { return device.is_cpu() ? GraphPool{} : at::cuda::graph_pool_handle(); }

void Graph::capture(GraphPool pool) {
  owner_ = std::this_thread::get_id();
  const auto begin_part = [&] {
    parts_.push_back({std::make_shared<at::cuda::CUDAGraph>(), c10::cuda::current_device()});
    parts_.back().graph->capture_begin(pool, cudaStreamCaptureModeThreadLocal);
  };
  const auto end_part = [&] {
    const c10::cuda::CUDAGuard guard(parts_.back().device);
    parts_.back().graph->capture_end();
  };
  const auto pause = [&](int label) {
    end_part();
    begin_part();
    parts_.back().before = [label](const Pause& on_pause) { on_pause(label); };
  };
  const auto on_switch = [&](const std::function<Action()>& prepare) {
    end_part();
    begin_part();
    const Action action = prepare();
    parts_.back().before = [start = action.start](const Pause& /*on_pause*/) { start(); };
    parts_.back().abandon = action.abandon;
  };
  begin_part();
  try {
    work_(pause, on_switch);
  } catch (...) {
    const std::exception_ptr cause = std::current_exception();
    try {
      end_part();  // leaves the stream usable
    } catch (const c10::Error&) {
      std::rethrow_exception(cause);
    }
    throw;
  }
  end_part();
}

void Graph::run(const Pause& on_pause) const {
  if (parts_.empty()) return work_(on_pause, switch_now);
  TORCH_CHECK(owner_ == std::this_thread::get_id(), "A graph must be launched by the thread that captured it");
  try {
    for (const Part& part : parts_) {
      part.before(on_pause);
      part.graph->replay();
    }
  } catch (...) {
    for (const Part& part : parts_) part.abandon();
    throw;
  }
}

#else

GraphPool new_graph_pool(c10::Device /*device*/) { return {}; }
void Graph::capture(GraphPool /*pool*/) { TORCH_CHECK(false, "Graphs need a GPU"); }
void Graph::run(const Pause& on_pause) const { work_(on_pause, switch_now); }

#endif

}  // namespace blockdraft
