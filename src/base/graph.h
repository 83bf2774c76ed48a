// Work that is captured once as CUDA graphs and then launched many times.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <thread>
#include <utility>
#include <vector>

#include <c10/core/Device.h>

namespace at::cuda {
struct CUDAGraph;
}

namespace blockdraft {

/// Graphs that share a pool reuse each other's temporary memory, so they must run on one stream.
using GraphPool = std::pair<unsigned long long, unsigned long long>;
GraphPool new_graph_pool(c10::Device device);

/// Runs `work` directly until it is captured, and launches the graphs from then on. The work must read and write only
/// tensors that outlive it, and never wait for the device.
class Graph {
 public:
  /// Work calls this with a label wherever the host must act between two of its parts, as it must to start a
  /// collective. Each part becomes a CUDA graph of its own.
  using Pause = std::function<void(int label)>;
  using Work = std::function<void(const Pause&)>;

  /// Work that spans devices calls a Switch once another is current. That begins a new part on the device's current
  /// stream, and calls `prepare`, which may allocate there and returns an action.
  struct Action {
    std::function<void()> start;            // runs on the host before the part
    std::function<void()> abandon = [] {};  // gives up what `start` holds, if a launch of the graph fails
  };
  using Switch = std::function<void(const std::function<Action()>& prepare)>;
  using SpanningWork = std::function<void(const Switch&)>;
  /// The Switch for work that is not being captured.
  static void switch_now(const std::function<Action()>& prepare) { prepare().start(); }

  explicit Graph(Work work) : work_([work = std::move(work)](const Pause& pause, const Switch&) { work(pause); }) {}
  explicit Graph(SpanningWork work)
      : work_([work = std::move(work)](const Pause&, const Switch& on_switch) { work(on_switch); }) {}

  /// Records the work, without running it, on the current stream, which must not be the default one. Run it once
  /// before, so that libraries are set up and kernels tuned. Captures must not overlap.
  void capture(GraphPool pool);

  /// A captured graph runs only on the thread that captured it.
  void run(const Pause& on_pause = [](int /*label*/) {}) const;

 private:
  struct Part {
    std::shared_ptr<at::cuda::CUDAGraph> graph;
    c10::DeviceIndex device = 0;
    std::function<void(const Pause&)> before = [](const Pause& /*on_pause*/) {};
    std::function<void()> abandon = [] {};
  };

  std::function<void(const Pause&, const Switch&)> work_;
  std::vector<Part> parts_;
  std::thread::id owner_;
};

/// The same for work that has a few sizes. Once any is captured, only those that are can run.
template <class Size>
class Graphs {
 public:
  explicit Graphs(Graph::Work work) : direct_(std::move(work)) {}
  explicit Graphs(Graph::SpanningWork work) : direct_(std::move(work)) {}

  /// Whoever calls these has set the work up for `size`.
  void capture(const Size& size, GraphPool pool) { captured_.emplace(size, direct_).first->second.capture(pool); }
  const Graph& operator[](const Size& size) const { return captured_.empty() ? direct_ : captured_.at(size); }

 private:
  Graph direct_;
  std::map<Size, Graph> captured_;
};

}  // namespace blockdraft
