// How drafter workers share gradients and weights. All of them make the same calls in the same order, on the calling
// thread's current stream, and never inside a CUDA graph.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "base/channel.h"
#include "base/multi_device/peer_links.h"

namespace blockdraft {

class Exchange {
 public:
  Exchange(int64_t rank, int64_t size) : rank_(rank), size_(size) {}
  virtual ~Exchange() = default;

  /// Replaces this worker's shard of `whole`, an fp32 vector, by its sum over the workers.
  virtual void reduce_scatter(const at::Tensor& whole) = 0;
  /// Fills every other shard of `whole` from its owner.
  virtual void all_gather(const at::Tensor& whole) = 0;

  at::Tensor shard(const at::Tensor& whole, int64_t owner) const { return whole.view({size_, -1})[owner]; }
  at::Tensor shard(const at::Tensor& whole) const { return shard(whole, rank_); }
  int64_t rank() const { return rank_; }
  int64_t size() const { return size_; }

 private:
  int64_t rank_;
  int64_t size_;
};

/// Where the drafter threads of one process meet. They read each other's buffers and add in a fixed order, so the sums
/// are repeatable, and the hosts wait only for each other, never for a device.
class ThreadExchangeGroup {
 public:
  ThreadExchangeGroup(int64_t size, std::stop_token stop, PeerLinks links = {})
      : barrier_(size, std::move(stop)), members_(size), links_(std::move(links)) {}

  std::unique_ptr<Exchange> join(int64_t rank, at::Device device);

 private:
  class Member;
  /// What one member shows the others.
  struct Shared {
    at::Tensor offered;
    Event ready;
    Event done_reading;
  };

  Barrier barrier_;
  std::vector<Shared> members_;
  PeerLinks links_;
};

/// Over a c10d process group, such as torch.distributed makes, with one drafter worker in each process.
std::unique_ptr<Exchange> join_process_group(const std::string& name);

}  // namespace blockdraft
