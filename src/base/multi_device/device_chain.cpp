#include "base/multi_device/device_chain.h"

#include <unordered_set>

#include <ATen/ops/from_blob.h>

#include "base/transfer.h"

namespace blockdraft {
namespace {

/// A graph's memory stays where it is, so its copies need not own it. If they did, no other graph could reuse it.
at::Tensor unowned(const at::Tensor& tensor) {
  TORCH_CHECK(tensor.is_contiguous(), "Only contiguous tensors move between devices");
  return at::for_blob(tensor.data_ptr(), tensor.sizes())
      .options(tensor.options())
      .target_device(tensor.device())
      .make_tensor();
}

struct Copy {
  at::Tensor to;
  at::Tensor from;
  bool through_host = false;

  /// On the current streams. `copy_` keeps torch from handing the pinned memory out again before it has been read.
  void enqueue() const {
    const c10::Stream arrival = current_stream(to.device());
    if (!through_host) return copy_on(arrival, to, from);
    const at::Tensor staged = at::empty(from.sizes(), at::dtype(from.dtype()).pinned_memory(from.is_cuda()));
    staged.copy_(from, /*non_blocking=*/true);
    record_event(current_stream(from.device())).block(arrival);
    to.copy_(staged, /*non_blocking=*/true);
  }
};

}  // namespace

void DeviceChain::move_to(at::Device device, DeviceLock* lock, const std::function<void(const Bring&)>& gather) {
  const at::Device origin = guard_.current_device();
  guard_.reset_device(device);
  std::vector<at::Tensor> owners;  // until the copies are enqueued
  on_switch_([&]() -> Graph::Action {
    std::vector<Copy> copies;
    std::unordered_set<at::Device> sources;
    gather([&](const at::Tensor& from) {
      if (!from.defined()) return from;
      at::Tensor to = at::empty(from.sizes(), from.options().device(device));
      owners.insert(owners.end(), {to, from});
      if (from.numel() > 0) copies.push_back({unowned(to), unowned(from), links_.stages(from.device(), device)});
      sources.insert(from.device());
      return to;
    });
    const auto start = [origin, device, lock, copies, sources, held = held_] {
      const Event done = record_event(current_stream(origin));
      if (held->lock != nullptr) {
        held->lock->released = done;
        *held = {};
      } else if (lock != nullptr) {
        done.synchronize();
      }
      const c10::Stream stream = current_stream(device);
      done.block(stream);
      for (const Copy& copy : copies) copy.enqueue();
      // What was copied may have been freed, and its memory must not be written before the copy is over.
      const Event copied = record_event(stream);
      for (const at::Device source : sources) copied.block(current_stream(source));
      if (lock == nullptr) return;
      *held = {lock, std::unique_lock(lock->mutex)};
      lock->released.block(stream);
    };
    return {start, [held = held_] { *held = {}; }};
  });
}

std::vector<c10::Stream> new_streams(std::span<const at::Device> devices) {
  std::vector<c10::Stream> streams;
  for (const at::Device device : devices) {
    if (std::ranges::count(streams, device, &c10::Stream::device) == 0) streams.push_back(new_stream(device));
  }
  return streams;
}

}  // namespace blockdraft
