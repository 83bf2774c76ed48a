// Times work on the first GPU by launching it as a CUDA graph, which leaves out the host's time.
#pragma once

#include <algorithm>

#include "base/graph.h"
#include "ops/backend.h"

namespace blockdraft::bench {

class Stopwatch {
 public:
  /// Seconds for one call of `work`, over about `duration` seconds.
  double time(const std::function<void()>& work, double duration = 0.02) const {
    Graph graph([&](const Graph::Pause& /*pause*/) { work(); });
    graph.run();
    graph.capture(new_graph_pool(device_));
    return time_launches(graph, std::max(3, static_cast<int>(duration / time_launches(graph, 1))));
  }

  at::Device device() const { return device_; }

 private:
  double time_launches(const Graph& graph, int repeats) const {
    Event start;
    Event end;
    graph.run();
    start.record(current_stream(device_));
    for (int i = 0; i < repeats; ++i) graph.run();
    end.record(current_stream(device_));
    end.synchronize();
    return start.seconds_until(end) / repeats;
  }

  at::Device device_ = parse_device("cuda:0");
  c10::StreamGuard guard_{new_stream(device_)};
};

}  // namespace blockdraft::bench
