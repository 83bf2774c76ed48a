// Times work on the first GPU by launching it as a CUDA graph, which leaves out the host's time.
#pragma once

#include <algorithm>
#include <functional>
#include <vector>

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

  /// Seconds for one call of each of `ways`. They take turns under sustained load, so that all see the same clocks.
  std::vector<double> time_in_turns(const std::vector<std::function<void()>>& ways) const {
    constexpr int kTurns = 4;
    time(ways.front(), 0.5);
    std::vector<double> seconds(ways.size());
    for (int turn = 0; turn < kTurns; ++turn) {
      for (size_t i = 0; i < ways.size(); ++i) seconds[i] += time(ways[i], 0.2) / kTurns;
    }
    return seconds;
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
