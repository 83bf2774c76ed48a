// Per-head RMSNorm with rotary embedding, forward and backward. A group of lanes takes a few heads of one token, which
// share its cosines and sines; each lane holds one vector of each head. For heads above 256 a group is two warps.
#include <bit>

#include "base/arithmetic.h"
#include "kernels/common/early_launch.cuh"
#include "kernels/common/reduce.cuh"
#include "kernels/rowwise/norm.cuh"
#include "kernels/rowwise/rope.h"

namespace blockdraft::kernels {
namespace {

constexpr int kThreads = 128;
constexpr int kHeads = 4;  // of each group

int lanes_for(int64_t head_size) { return std::bit_ceil(static_cast<unsigned>(head_size / kVectorSize)); }

__device__ void sync_group(int lanes) {
  if (lanes > 32) return __syncthreads();
  __syncwarp();
}

/// Element j of thread t is at j * kThreads + t, which keeps lanes in different banks.
using Exchange = float[kVectorSize * kThreads];

/// What one lane works on.
struct Place {
  int64_t token;
  int first_head;
  int heads;  // 0 or less for a lane without work, which still takes part in the warp's exchanges
  int column;

  __device__ Place(const RopeInputs& in, int lanes, unsigned group) {
    const unsigned groups_per_token = ceil_div(in.count, kHeads);
    token = group / groups_per_token;
    first_head = group % groups_per_token * kHeads;
    column = threadIdx.x % lanes * kVectorSize;
    heads = token < in.tokens && column < in.size ? in.count - first_head : 0;
  }

  __device__ int64_t offset(int head, int64_t token_stride, int64_t head_stride) const {
    return token * token_stride + (first_head + head) * head_stride + column;
  }

  __device__ Packed load_head(const RopeInputs& in, int head) const {
    return head < heads ? load_packed(in.heads + offset(head, in.token_stride, in.head_stride)) : Packed{};
  }
};

/// One lane's share of a token's rotation.
class Rotation {
 public:
  /// Turns forward (+1) or back (-1).
  __device__ Rotation(const RopeInputs& in, const Place& place, float direction) {
    const int half = in.rotated / 2;
    const int first_lane = threadIdx.x - place.column / kVectorSize;
#pragma unroll
    for (int j = 0; j < kVectorSize; ++j) {
      const int element = place.column + j;
      const bool turns = place.heads > 0 && element < in.rotated;
      const bool leads = element < half;
      const int partner = !turns ? element : leads ? element + half : element - half;
      const int64_t angle = place.token * in.rotated + (leads ? element : partner);
      cos_[j] = turns ? in.rotation[angle] : 1;
      sin_[j] = turns ? in.rotation[angle + half] * (leads ? -direction : direction) : 0;
      partners_[j] = partner % kVectorSize * kThreads + first_lane + partner / kVectorSize;
    }
  }

  __device__ Floats apply(const Floats& x, Exchange& exchange, int lanes) const {
    sync_group(lanes);
#pragma unroll
    for (int j = 0; j < kVectorSize; ++j) exchange[j * kThreads + threadIdx.x] = x[j];
    sync_group(lanes);
    return each([&](int j) { return x[j] * cos_[j] + exchange[partners_[j]] * sin_[j]; });
  }

 private:
  Floats cos_;
  Floats sin_;
  int partners_[kVectorSize];
};

__device__ Floats gain_factors(const RopeInputs& in, int lanes) {
  const int column = threadIdx.x % lanes * kVectorSize;
  const bool present = in.gain.weight != nullptr && column < in.size;
  return factors_of(in.gain, present ? load_packed(in.gain.weight + column) : Packed{});
}

__device__ float mean_over_head(float sum, const RopeInputs& in, int lanes) {
  __shared__ float of_warp[kThreads / 32];
  sum = reduce_lanes(sum, Sum{}, lanes);
  if (lanes > 32) {
    __syncthreads();
    if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = sum;
    __syncthreads();
    sum += of_warp[(threadIdx.x / 32) ^ 1];
  }
  return __fdividef(sum, static_cast<int>(in.size));
}

__global__ void __launch_bounds__(kThreads) norm_rope_kernel(NormRope a, int lanes) {
  __shared__ Exchange exchange;
  begin_in_turn();
  const RopeInputs& in = a.in;
  const Place place(in, lanes, blockIdx.x * (kThreads / lanes) + threadIdx.x / lanes);
  Packed heads[kHeads];
#pragma unroll
  for (int head = 0; head < kHeads; ++head) heads[head] = place.load_head(in, head);
  const Floats factors = gain_factors(in, lanes);
  const Rotation rotation(in, place, 1);
#pragma unroll
  for (int head = 0; head < kHeads; ++head) {
    Floats x = to_floats(heads[head]);
    if (in.gain.weight != nullptr) {
      x = to_floats(apply_gain(in.gain, factors, x, rsqrtf(mean_over_head(dot(x, x), in, lanes) + in.gain.eps)));
    }
    x = rotation.apply(x, exchange, lanes);
    if (head < place.heads) store(a.out + place.offset(head, in.count * in.size, in.size), x);
  }
}

template <class Gradient>
__global__ void __launch_bounds__(kThreads, 4)
    norm_rope_backward_kernel(NormRopeBackward a, const Gradient* grad_out, int lanes) {
  __shared__ Exchange exchange;
  const RopeInputs& in = a.in;
  const bool has_norm = in.gain.weight != nullptr;
  const Floats factors = gain_factors(in, lanes);
  const unsigned groups = in.tokens * ceil_div(in.count, kHeads);
  Floats grad_gain{};
  for (unsigned first = blockIdx.x * (kThreads / lanes); first < groups; first += gridDim.x * (kThreads / lanes)) {
    const Place place(in, lanes, first + threadIdx.x / lanes);
    Packed heads[kHeads];
    Floats grads[kHeads];
#pragma unroll
    for (int head = 0; head < kHeads; ++head) {
      heads[head] = has_norm ? place.load_head(in, head) : Packed{};
      grads[head] = head < place.heads ? load(grad_out + place.offset(head, in.count * in.size, in.size)) : Floats{};
    }
    const Rotation rotation(in, place, -1);
#pragma unroll
    for (int head = 0; head < kHeads; ++head) {
      Floats grad = rotation.apply(grads[head], exchange, lanes);
      if (has_norm) {
        const Floats x = to_floats(heads[head]);
        const float mean_square = mean_over_head(dot(x, x), in, lanes);
        const float inverse_rms = head < place.heads ? rsqrtf(mean_square + in.gain.eps) : 0;
        const Floats share = each([&](int j) { return grad[j] * x[j] * inverse_rms; });
        grad_gain = each([&](int j) { return grad_gain[j] + share[j]; });
        const float along_x = mean_over_head(dot(share, factors), in, lanes) * inverse_rms;
        grad = each([&](int j) { return (grad[j] * factors[j] - x[j] * along_x) * inverse_rms; });
      }
      if (head < place.heads) store(a.grad_heads + place.offset(head, a.grad_token_stride, in.size), grad);
    }
  }
  if (!has_norm) return;
  sync_group(lanes);
#pragma unroll
  for (int j = 0; j < kVectorSize; ++j) exchange[j * kThreads + threadIdx.x] = grad_gain[j];
  __syncthreads();
  for (int element = threadIdx.x; element < in.size; element += kThreads) {
    float sum = 0;
    for (int thread = element / kVectorSize; thread < kThreads; thread += lanes) {
      sum += exchange[element % kVectorSize * kThreads + thread];
    }
    a.grad_gain[blockIdx.x * in.size + element] = sum;
  }
}

}  // namespace

void run(const NormRope& arguments, Stream stream) {
  const int lanes = lanes_for(arguments.in.size);
  const int64_t groups = arguments.in.tokens * ceil_div(arguments.in.count, kHeads);
  launch_early(norm_rope_kernel, ceil_div(groups * lanes, kThreads), kThreads, 0, stream, arguments, lanes);
}

void run(const NormRopeBackward& arguments, Stream stream) {
  const auto launch_with = [&]<class Gradient>(const Gradient* grad_out) {
    launch(norm_rope_backward_kernel<Gradient>, arguments.blocks, kThreads, 0, stream, arguments, grad_out,
           lanes_for(arguments.in.size));
  };
  arguments.fp32_grad_out != nullptr ? launch_with(arguments.fp32_grad_out) : launch_with(arguments.grad_out);
}

}  // namespace blockdraft::kernels
