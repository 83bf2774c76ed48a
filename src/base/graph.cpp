#include "base/graph.h"

#include <c10/util/Exception.h>
#ifdef BLOCKDRAFT_CUDA
#include <ATen/cuda/CUDAGraph.h>
#endif

namespace blockdraft {

#ifdef BLOCKDRAFT_CUDA

GraphPool new_graph_pool(c10::Device device) { return device.is_cpu() ? GraphPool{} : at::cuda::graph_pool_handle(); }

void Graph::capture(GraphPool pool) {
  owner_ = std::this_thread::get_id();
  const auto begin_part = [&] {
    parts_.push_back(std::make_shared<at::cuda::CUDAGraph>());
    parts_.back()->capture_begin(pool, cudaStreamCaptureModeThreadLocal);
  };
  begin_part();
  try {
    work_([&](int label) {
      parts_.back()->capture_end();
      labels_.push_back(label);
      begin_part();
    });
  } catch (...) {
    const std::exception_ptr cause = std::current_exception();
    try {
      parts_.back()->capture_end();  // leaves the stream usable
    } catch (const c10::Error&) {
      std::rethrow_exception(cause);
    }
    throw;
  }
  parts_.back()->capture_end();
}

void Graph::run(const Pause& on_pause) const {
  if (parts_.empty()) return work_(on_pause);
  TORCH_CHECK(owner_ == std::this_thread::get_id(), "A graph must be launched by the thread that captured it");
  for (size_t part = 0; part < parts_.size(); ++part) {
    parts_[part]->replay();
    if (part < labels_.size()) on_pause(labels_[part]);
  }
}

#else

GraphPool new_graph_pool(c10::Device /*device*/) { return {}; }
void Graph::capture(GraphPool /*pool*/) { TORCH_CHECK(false, "Graphs need a GPU"); }
void Graph::run(const Pause& on_pause) const { work_(on_pause); }

#endif

}  // namespace blockdraft
