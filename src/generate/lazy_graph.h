// CUDA graphs for the work that a decoding loop repeats, and the sizes that such work is padded to.
#pragma once

#include <algorithm>

#include "base/graph.h"
#include "ops/backend.h"

namespace blockdraft {

/// Makes `stream` current, since graphs cannot be captured on the default one. No work is in flight on the caller's
/// stream when this begins, nor on `stream` when it ends, so tensors may pass between them.
class OnStream {
 public:
  explicit OnStream(c10::Stream stream) : guard_(stream) { synchronize(guard_.original_stream()); }
  OnStream(const OnStream&) = delete;
  OnStream& operator=(const OnStream&) = delete;

  ~OnStream() {
    try {
      synchronize(guard_.current_stream());
    } catch (const c10::Error&) {  // NOLINT(bugprone-empty-catch): the device reports it again at its next use
    }
  }

 private:
  c10::StreamGuard guard_;
};

/// The first run is direct, and later ones launch a CUDA graph, if the first showed that the work can be captured.
class LazyGraph {
 public:
  LazyGraph(const ops::Backend& backend, GraphPool pool, std::function<void()> work)
      : backend_(backend), pool_(pool), graph_([work = std::move(work)](const Graph::Pause& /*pause*/) { work(); }) {}

  void run() {
    if (runs_++ == 0) {
      capturable_ = backend_.runs_capturable([&] { graph_.run(); });
      return;
    }
    if (capturable_ && !is_captured_) {
      graph_.capture(pool_);
      is_captured_ = true;
    }
    graph_.run();
  }

  bool captures_next() const { return runs_ == 1 && capturable_; }
  /// Whether all later runs are alike.
  bool is_set_up() const { return runs_ >= 2; }
  bool is_captured() const { return is_captured_; }

 private:
  const ops::Backend& backend_;
  GraphPool pool_;
  Graph graph_;
  int64_t runs_ = 0;
  bool capturable_ = false;
  bool is_captured_ = false;
};

/// The next of 1, 2, 3, 4, 6, 8, 12, 16, 24 ... Libraries and graphs pay for each new shape, so sizes are padded.
constexpr int64_t padded_size(int64_t size) {
  int64_t power = 1;
  while (power < size) power *= 2;
  return power * 3 / 4 >= size ? power * 3 / 4 : power;
}

/// The tokens in a pass over whole rows. The CPU pays nothing for a new shape.
inline int64_t padded_pass(int64_t tokens, at::Device device) {
  return device.is_cuda() ? padded_size(std::max<int64_t>(tokens, 64)) : tokens;
}

}  // namespace blockdraft
