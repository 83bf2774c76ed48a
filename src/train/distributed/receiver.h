// Brings tensors from other devices to one, in chunks, so that one chunk is copied while another is added.
#pragma once

#include <array>
#include <unordered_map>

#include "base/multi_device/peer_links.h"

namespace blockdraft {

/// For one thread. Both calls read `from` once `ready` has passed, write `to` after the work that the current stream
/// has been given, and make that stream wait for the result. The tensors are contiguous. The host never waits.
class Receiver {
 public:
  static constexpr int64_t kChunkBytes = 16 << 20;

  /// `links` must outlive it.
  Receiver(at::Device device, const PeerLinks& links) : device_(device), links_(links) {}

  void copy(const at::Tensor& to, const at::Tensor& from, const Event& ready);
  /// to += from, in fp32.
  void add(const at::Tensor& to, const at::Tensor& from, const Event& ready);

 private:
  /// What one chunk in flight uses.
  struct Slot {
    at::Tensor staging;  // on the host
    at::Tensor inbox;
    Event arrived;  // so `staging` is free
    Event added;    // so `inbox` is free
  };

  bool is_local(at::Device peer) const;
  /// The first call for a peer, of either kind, reserves all that later ones need.
  void allocate_for(at::Device peer);
  Slot& next_slot() { return slots_[chunks_++ % slots_.size()]; }
  /// Enqueues one chunk of bytes, and records the slot's `arrived`.
  void fetch(Slot& slot, const at::Tensor& to, const at::Tensor& from, const Event& ready);
  c10::Stream inbound();
  c10::Stream adder();
  c10::Stream outbound(at::Device peer);

  at::Device device_;
  const PeerLinks& links_;
  std::array<Slot, 3> slots_;
  size_t chunks_ = 0;
  std::optional<c10::Stream> inbound_;
  std::optional<c10::Stream> adder_;
  std::unordered_map<at::Device, c10::Stream> outbound_;  // on each peer whose copies are staged
};

}  // namespace blockdraft
