// CUDA graphs for the work that a decoding loop repeats, and the sizes that such work is padded to.
#pragma once

#include <algorithm>

#include "target/stage.h"

namespace blockdraft {

/// Makes the streams current, since graphs cannot be captured on a default one. No work is in flight on the caller's
/// stream when this begins, nor on these when it ends, so tensors may pass between them.
class OnStreams {
 public:
  explicit OnStreams(const std::vector<c10::Stream>& streams) : streams_(streams) {
    for (const c10::Stream stream : streams_) synchronize(current_stream(stream.device()));
    guard_.emplace(streams_);
  }
  OnStreams(const OnStreams&) = delete;
  OnStreams& operator=(const OnStreams&) = delete;

  ~OnStreams() {
    try {
      std::ranges::for_each(streams_, synchronize);
    } catch (const c10::Error&) {  // NOLINT(bugprone-empty-catch): the device reports it again at its next use
    }
  }

 private:
  std::vector<c10::Stream> streams_;
  std::optional<StreamsGuard> guard_;
};

/// The first run is direct, and later ones launch a CUDA graph, if the first showed that the work can be captured.
class LazyGraph {
 public:
  LazyGraph(std::vector<ops::SharedBackend> backends, GraphPool pool, Graph::SpanningWork work)
      : backends_(std::move(backends)), pool_(pool), graph_(std::move(work)) {}

  void run() {
    if (runs_++ == 0) {
      capturable_ = runs_capturable(backends_, [&] { graph_.run(); });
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
  std::vector<ops::SharedBackend> backends_;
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
