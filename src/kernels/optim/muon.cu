// Muon's passes before and after the orthogonalisation. A thread takes one vector.
#include "base/arithmetic.h"
#include "kernels/common/vector.cuh"
#include "kernels/optim/muon.h"

namespace blockdraft::kernels {
namespace {

constexpr int kThreads = 256;

__device__ int64_t first_of_thread() { return (int64_t{blockIdx.x} * kThreads + threadIdx.x) * kVectorSize; }

__global__ void muon_momentum_kernel(MuonMomentum a) {
  const int64_t first = first_of_thread();
  if (first >= a.size) return;
  const float scale = *a.scale;
  if (scale == 0) return store(a.gradient + first, Floats{});
  const Floats gradient = load(a.gradient + first);
  const Floats before = load(a.mean + first);
  const auto blended = [&](const Floats& past) {
    return each([&](int j) { return past[j] * a.momentum + gradient[j] * scale * (1 - a.momentum); });
  };
  const Floats mean = blended(before);
  store(a.mean + first, mean);
  store(a.gradient + first, blended(mean));
}

__global__ void muon_step_kernel(MuonStep a) {
  const int64_t first = first_of_thread();
  if (first >= a.size || *a.scale == 0) return;
  const Floats direction = load(a.direction + first);
  const Floats before = load(a.master + first);
  const Floats master = each([&](int j) { return before[j] * a.kept_weight - direction[j] * a.rate; });
  store(a.master + first, master);
  store(a.weights + first, master);
}

}  // namespace

void run(const MuonMomentum& arguments, Stream stream) {
  launch(muon_momentum_kernel, ceil_div(arguments.size / kVectorSize, kThreads), kThreads, 0, stream, arguments);
}

void run(const MuonStep& arguments, Stream stream) {
  launch(muon_step_kernel, ceil_div(arguments.size / kVectorSize, kThreads), kThreads, 0, stream, arguments);
}

}  // namespace blockdraft::kernels
