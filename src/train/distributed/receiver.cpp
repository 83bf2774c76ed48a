#include "train/distributed/receiver.h"

#ifdef BLOCKDRAFT_CUDA
#include <c10/cuda/CUDAGuard.h>
#endif

namespace blockdraft {
namespace {

/// As `new_stream`, but its kernels start ahead of the waiting thread blocks of other streams.
c10::Stream new_high_priority_stream(at::Device device) {
#ifdef BLOCKDRAFT_CUDA
  if (device.is_cuda()) {
    const c10::cuda::CUDAGuard guard(device);
    int lowest = 0;
    int highest = 0;
    cudaStream_t stream = nullptr;
    C10_CUDA_CHECK(cudaDeviceGetStreamPriorityRange(&lowest, &highest));
    C10_CUDA_CHECK(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, highest));
    return c10::cuda::getStreamFromExternal(stream, device.index());
  }
#endif
  return new_stream(device);
}

std::vector<at::Tensor> chunks_of(const at::Tensor& tensor) {
  return tensor.view(-1).view(at::kByte).split(Receiver::kChunkBytes);
}

}  // namespace

void Receiver::copy(const at::Tensor& to, const at::Tensor& from, const Event& ready) {
  const c10::Stream caller = current_stream(device_);
  allocate_for(from.device());
  if (!links_.stages(from.device(), device_)) {
    ready.block(caller);
    return copy_on(caller, to, from);
  }
  record_event(caller).block(inbound());
  const std::vector<at::Tensor> destinations = chunks_of(to);
  const std::vector<at::Tensor> sources = chunks_of(from);
  for (size_t chunk = 0; chunk < sources.size(); ++chunk)
    fetch(next_slot(), destinations[chunk], sources[chunk], ready);
  record_event(inbound()).block(caller);
}

void Receiver::add(const at::Tensor& to, const at::Tensor& from, const Event& ready) {
  const c10::Stream caller = current_stream(device_);
  if (is_local(from.device())) {
    ready.block(caller);
    to.add_(from);
    return;
  }
  allocate_for(from.device());
  record_event(caller).block(adder());
  const std::vector<at::Tensor> sums = chunks_of(to);
  const std::vector<at::Tensor> terms = chunks_of(from);
  for (size_t chunk = 0; chunk < terms.size(); ++chunk) {
    Slot& slot = next_slot();
    const at::Tensor term = slot.inbox.narrow(0, 0, terms[chunk].size(0));
    slot.added.block(inbound());
    fetch(slot, term, terms[chunk], ready);
    slot.arrived.block(adder());
    const c10::StreamGuard guard(adder());
    sums[chunk].view(at::kFloat).add_(term.view(at::kFloat));
    slot.added.record(adder());
  }
  record_event(adder()).block(caller);
}

bool Receiver::is_local(at::Device peer) const { return peer == device_ && !links_.stages(peer, device_); }

void Receiver::allocate_for(at::Device peer) {
  if (is_local(peer)) return;
  const c10::StreamGuard guard(inbound());  // memory that another stream has freed may still be in use
  for (Slot& slot : slots_) {
    if (!slot.inbox.defined()) slot.inbox = at::empty({kChunkBytes}, at::device(device_).dtype(at::kByte));
    if (!slot.staging.defined() && links_.stages(peer, device_)) {
      slot.staging = host_buffer({kChunkBytes}, at::kByte, device_);
    }
  }
}

void Receiver::fetch(Slot& slot, const at::Tensor& to, const at::Tensor& from, const Event& ready) {
  if (links_.stages(from.device(), device_)) {
    const at::Tensor staged = slot.staging.narrow(0, 0, from.size(0));
    const c10::Stream leaving = outbound(from.device());
    ready.block(leaving);
    slot.arrived.block(leaving);
    copy_on(leaving, staged, from);
    record_event(leaving).block(inbound());
    copy_on(inbound(), to, staged);
  } else {
    ready.block(inbound());
    copy_on(inbound(), to, from);
  }
  slot.arrived.record(inbound());
}

c10::Stream Receiver::inbound() {
  if (!inbound_) inbound_ = new_stream(device_);
  return *inbound_;
}

c10::Stream Receiver::adder() {
  if (!adder_) adder_ = new_high_priority_stream(device_);
  return *adder_;
}

c10::Stream Receiver::outbound(at::Device peer) {
  if (!outbound_.contains(peer)) outbound_.emplace(peer, new_stream(peer));
  return outbound_.at(peer);
}

}  // namespace blockdraft
