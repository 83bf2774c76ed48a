// Work that moves from device to device, on the calling thread's current stream of each. Whatever is enqueued after a
// move waits for all that came before it, so the streams act as one, and tensors may be freed as on one.
#pragma once

#include <mutex>
#include <span>

#include "base/graph.h"
#include "base/multi_device/peer_links.h"

namespace blockdraft {

/// Lets the chains of several threads use something one after another, in the order in which they came.
struct DeviceLock {
  std::mutex mutex;  // held while the work is enqueued
  Event released;    // the end of that work on the device
};

class DeviceChain {
 public:
  /// Returns a tensor on the new device, which has the contiguous argument's values once the move is over. An
  /// undefined tensor stays undefined.
  using Bring = std::function<at::Tensor(const at::Tensor&)>;

  /// `links` must outlive it.
  DeviceChain(at::Device first, const PeerLinks& links, Graph::Switch on_switch)
      : guard_(first), links_(links), on_switch_(std::move(on_switch)) {}

  /// Gives up any lock that it holds, makes `device` current, copies what `gather` brings, and takes `lock` if there
  /// is one. Before its first lock the host waits for the device, so that no chain queues behind one that is not ready.
  void move_to(at::Device device, DeviceLock* lock, const std::function<void(const Bring&)>& gather);

 private:
  struct Held {
    DeviceLock* lock = nullptr;
    std::unique_lock<std::mutex> guard;
  };

  c10::DeviceGuard guard_;
  const PeerLinks& links_;
  Graph::Switch on_switch_;
  std::shared_ptr<Held> held_ = std::make_shared<Held>();  // a graph keeps it for its launches
};

/// One for each distinct device, in their order.
std::vector<c10::Stream> new_streams(std::span<const at::Device> devices);

/// Makes each stream the current one of its device, and the first's device the current device.
class StreamsGuard {
 public:
  explicit StreamsGuard(c10::ArrayRef<c10::Stream> streams) : first_(streams.front()), others_(streams.slice(1)) {}

 private:
  c10::StreamGuard first_;
  c10::MultiStreamGuard others_;
};

}  // namespace blockdraft
