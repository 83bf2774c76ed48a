#include "base/device.h"

#include <chrono>
#include <sys/resource.h>
#include <unistd.h>

#include <ATen/Context.h>
#include <ATen/DeviceAccelerator.h>
#include <ATen/cpu/Utils.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#ifdef BLOCKDRAFT_CUDA
#include <ATen/cuda/CUDAContextLight.h>
#include <c10/cuda/CUDAGuard.h>
#endif

#include "base/error.h"

namespace blockdraft {
namespace {

constexpr int kMaxGpus = 128;

DeviceInfo describe_cpu() {
  const int64_t bytes = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
  auto features = at::cpu::get_cpu_capabilities();
  const auto has = [&](const char* feature) { return features.contains(feature) && features[feature].toBool(); };
  return {.name = "CPU", .free_bytes = bytes, .has_bf16 = has("avx512_bf16") || has("amx_bf16") || has("bf16")};
}

}  // namespace

#ifdef BLOCKDRAFT_CUDA

constexpr const char* kNoGpuAdvice = "Check nvidia-smi and CUDA_VISIBLE_DEVICES, or use --device cpu.";

int gpu_count() {
  const int count = static_cast<unsigned char>(c10::cuda::device_count());
  if (count > 0) at::globalContext().lazyInitDevice(at::kCUDA);
  return count;
}

DeviceInfo describe(at::Device device) {
  if (device.is_cpu()) return describe_cpu();
  const c10::cuda::CUDAGuard guard(device);
  const cudaDeviceProp& gpu = *at::cuda::getDeviceProperties(device.index());
  size_t free_bytes = 0;
  size_t total_bytes = 0;
  int driver = 0;
  C10_CUDA_CHECK(cudaMemGetInfo(&free_bytes, &total_bytes));
  C10_CUDA_CHECK(cudaDriverGetVersion(&driver));
  return {.name = gpu.name,
          .capability = gpu.major * 10 + gpu.minor,
          .multiprocessors = gpu.multiProcessorCount,
          .driver = driver,
          .free_bytes = static_cast<int64_t>(free_bytes)};
}

bool has_peer_access(at::Device from, at::Device to) {
  return from == to || from.is_cpu() || to.is_cpu() || at::cuda::canDeviceAccessPeer(from.index(), to.index());
}

at::Tensor host_buffer(at::IntArrayRef shape, at::ScalarType dtype, at::Device device) {
  if (device.is_cpu() || c10::multiply_integers(shape) == 0) return at::empty(shape, dtype);
  // Torch's pinned allocator rounds sizes up to a power of two, which would waste gigabytes on a checkpoint.
  const c10::cuda::CUDAGuard guard(device);
  void* memory = nullptr;
  C10_CUDA_CHECK(
      cudaHostAlloc(&memory, c10::multiply_integers(shape) * c10::elementSize(dtype), cudaHostAllocPortable));
  return at::from_blob(memory, shape, cudaFreeHost, at::dtype(dtype));
}

c10::Stream new_stream(at::Device device) {
  if (device.is_cpu()) return c10::Stream(c10::Stream::DEFAULT, device);
  // Torch's pool hands out 32 streams in turn, and two workers must never share one. The allocator keeps using the
  // stream after its owner is gone, so it is never destroyed.
  const c10::cuda::CUDAGuard guard(device);
  cudaStream_t stream = nullptr;
  C10_CUDA_CHECK(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  return c10::cuda::getStreamFromExternal(stream, device.index());
}

#else

constexpr const char* kNoGpuAdvice =
    "This build has no CUDA kernels: install it again, with PyPI's torch and without BLOCKDRAFT_CUDA=OFF.";

int gpu_count() { return 0; }
DeviceInfo describe(at::Device /*device*/) { return describe_cpu(); }
bool has_peer_access(at::Device /*from*/, at::Device /*to*/) { return true; }
at::Tensor host_buffer(at::IntArrayRef shape, at::ScalarType dtype, at::Device /*device*/) {
  return at::empty(shape, dtype);
}
c10::Stream new_stream(at::Device device) { return c10::Stream(c10::Stream::DEFAULT, device); }

#endif

at::Device parse_device(const std::string& name) {
  if (name == "cpu" || (name.empty() && gpu_count() == 0)) return at::kCPU;
  int index = 0;
  while (index < kMaxGpus && name != concat("cuda:", index)) ++index;
  if (name.empty() || name == "cuda") index = 0;
  require(index < kMaxGpus, "Unknown device \"", name, "\". Use cpu or cuda:N.");
  require(index < gpu_count(), "There is no device ", name, ": ", gpu_count(), " GPUs are usable. ", kNoGpuAdvice);
  return {at::kCUDA, static_cast<c10::DeviceIndex>(index)};
}

MemoryUse memory_use(at::Device device) {
  if (device.is_cpu()) {
    rusage usage{};
    getrusage(RUSAGE_SELF, &usage);
    return {.peak_reserved = usage.ru_maxrss * 1024};
  }
  const auto reserved = at::accelerator::getDeviceStats(device.index()).reserved_bytes[0];
  return {.reserved = reserved.current, .peak_reserved = reserved.peak};
}

void release_cached_memory(at::Device device) {
  if (!device.is_cpu()) at::accelerator::emptyCache();
}

void reset_peak_memory(at::Device device) {
  if (!device.is_cpu()) at::accelerator::resetPeakStats(device.index());
}

c10::Stream current_stream(at::Device device) { return c10::impl::VirtualGuardImpl(device.type()).getStream(device); }

void synchronize(c10::Stream stream) {
  if (!stream.device().is_cpu()) stream.synchronize();
}

void Event::record(c10::Stream stream) {
  host_seconds_ = now_seconds();
  event_.reset();  // copies keep the point that they were made at
  if (stream.device().is_cpu()) return;
  event_ = std::make_shared<c10::Event>(stream.device_type(), c10::EventFlag::BACKEND_DEFAULT);
  event_->record(stream);
}

void Event::block(c10::Stream stream) const {
  if (stream.device().is_cpu()) {
    synchronize();
  } else if (event_) {
    event_->block(stream);
  }
}

void Event::synchronize() const {
  if (event_) event_->synchronize();
}

bool Event::has_passed() const { return !event_ || event_->query(); }

double Event::seconds_until(const Event& later) const {
  return event_ ? event_->elapsedTime(*later.event_) / 1000 : later.host_seconds_ - host_seconds_;
}

double now_seconds() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

}  // namespace blockdraft
