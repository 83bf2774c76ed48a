// A causal convolution over the slots of each block, forward and backward. A thread takes one vector of channels.
#include <algorithm>
#include <array>

#include "base/arithmetic.h"
#include "kernels/common/reduce.cuh"
#include "kernels/common/vector.cuh"
#include "kernels/variants/block_convolution.h"

namespace blockdraft::kernels {
namespace {

constexpr int kMaxThreads = 128;
constexpr int kBatch = 4;  // rows that a thread has in flight

__device__ int own_column() { return (blockIdx.y * blockDim.x + threadIdx.x) * kVectorSize; }

template <class Arguments>
void launch_over_columns(void (*kernel)(Arguments), int64_t row_tiles, const Arguments& arguments, Stream stream) {
  const int64_t vectors = arguments.width / kVectorSize;
  const int64_t threads = std::min<int64_t>(round_up(vectors, 32), kMaxThreads);
  launch(kernel, dim3(row_tiles, ceil_div(vectors, threads)), threads, 0, stream, arguments);
}

/// A thread block takes kBatch rows.
template <int kSize>
__global__ void __launch_bounds__(kMaxThreads) block_convolution_kernel(BlockConvolution a) {
  const ConvolutionWeights& w = a.weights;
  const int column = own_column();
  if (column >= a.width) return;
  const int groups = a.width / w.group;
  const int first = blockIdx.x * kBatch;
  const Bf16* own_deltas = w.deltas + column / w.group;

  Packed x[kBatch + kSize - 1];  // from row first - (kSize - 1)
  float deltas[kBatch][kSize];
  Packed base[kSize];
#pragma unroll
  for (int i = 0; i < kBatch + kSize - 1; ++i) {
    const int64_t row = min(max(first + i - (kSize - 1), 0), a.rows - 1);
    x[i] = load_packed(a.x + row * a.width + column);
  }
#pragma unroll
  for (int j = 0; j < kSize; ++j) {
    base[j] = load_packed(w.base + j * a.width + column);
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      deltas[i][j] = __bfloat162float(own_deltas[min(first + i, a.rows - 1) * w.delta_stride + j * groups]);
    }
  }

#pragma unroll
  for (int i = 0; i < kBatch; ++i) {
    if (first + i >= a.rows) break;
    const int slot = (first + i) % w.block_size;
    Floats sum{};
#pragma unroll
    for (int j = 0; j < kSize; ++j) {
      if (j > slot) break;
      const Floats coefficient = to_floats(base[j]);
      const Floats earlier = to_floats(x[i + kSize - 1 - j]);
      sum = each([&](int c) { return sum[c] + (coefficient[c] + deltas[i][j]) * earlier[c]; });
    }
    store(a.out + int64_t{first + i} * a.width + column, sum);
  }
}

/// A thread block takes one share of the rows, from the last to the first. Row r of x meets row r + j of the gradient
/// through that row's delta j, so each delta is read once and can be overwritten there. Where r + j leaves the block it
/// wraps round to a delta that the forward pass does not use, whose gradient is 0.
template <int kSize>
__global__ void __launch_bounds__(kMaxThreads) block_convolution_backward_kernel(BlockConvolutionBackward a) {
  const ConvolutionWeights& w = a.weights;
  const bool inside = own_column() < a.width;  // the others only take part in shuffles
  const int column = inside ? own_column() : 0;
  const int groups = a.width / w.group;
  const int first = blockIdx.x * a.rows_per_share;
  Bf16* own_deltas = w.deltas + column / w.group;
  const auto leaves_block = [&](int row, int j) { return row % w.block_size + j >= w.block_size; };
  const auto delta_at = [&](int row, int j) {
    return own_deltas + (row + j - (leaves_block(row, j) ? w.block_size : 0)) * w.delta_stride + j * groups;
  };

  Packed base[kSize];
  Packed later[kSize] = {};  // rows r, r + 1, ... of the gradient
  Floats grad_base[kSize] = {};
#pragma unroll
  for (int j = 0; j < kSize; ++j) base[j] = load_packed(w.base + j * a.width + column);

  for (int last = min(first + a.rows_per_share, a.rows) - 1; last >= first; last -= kBatch) {
    Packed xs[kBatch];
    Packed grads[kBatch];
    float deltas[kBatch][kSize];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int row = max(last - i, first);
      xs[i] = load_packed(a.x + int64_t{row} * a.width + column);
      grads[i] = load_packed(a.grad_out + int64_t{row} * a.width + column);
#pragma unroll
      for (int j = 0; j < kSize; ++j) deltas[i][j] = inside ? __bfloat162float(*delta_at(row, j)) : 0;
    }
    __syncwarp();  // a group's lanes have all read its deltas

#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int row = last - i;
      if (row < first) break;
#pragma unroll
      for (int j = kSize - 1; j > 0; --j) later[j] = later[j - 1];
      later[0] = grads[i];
      const Floats x = to_floats(xs[i]);
      Floats grad_x{};
#pragma unroll
      for (int j = 0; j < kSize; ++j) {
        const Floats grad = to_floats(leaves_block(row, j) ? Packed{} : later[j]);
        const Floats coefficient = to_floats(base[j]);
        grad_x = each([&](int c) { return grad_x[c] + (coefficient[c] + deltas[i][j]) * grad[c]; });
        grad_base[j] = each([&](int c) { return grad_base[j][c] + grad[c] * x[c]; });
        const float grad_delta = reduce_lanes(dot(grad, x), Sum{}, w.group / kVectorSize);
        if (inside && (column & (w.group - 1)) == 0) *delta_at(row, j) = __float2bfloat16(grad_delta);
      }
      if (inside) store(a.grad_x + int64_t{row} * a.width + column, grad_x);
    }
  }
  if (!inside) return;
#pragma unroll
  for (int j = 0; j < kSize; ++j) {
    store(a.grad_base + (int64_t{blockIdx.x} * kSize + j) * a.width + column, grad_base[j]);
  }
}

}  // namespace

void run(const BlockConvolution& arguments, Stream stream) {
  const std::array<void (*)(BlockConvolution), kMaxConvolutionSize> by_size{
      block_convolution_kernel<1>, block_convolution_kernel<2>, block_convolution_kernel<3>,
      block_convolution_kernel<4>};
  launch_over_columns(by_size.at(arguments.weights.size - 1), ceil_div(arguments.rows, kBatch), arguments, stream);
}

void run(const BlockConvolutionBackward& arguments, Stream stream) {
  const std::array<void (*)(BlockConvolutionBackward), kMaxConvolutionSize> by_size{
      block_convolution_backward_kernel<1>, block_convolution_backward_kernel<2>, block_convolution_backward_kernel<3>,
      block_convolution_backward_kernel<4>};
  launch_over_columns(by_size.at(arguments.weights.size - 1), ceil_div(arguments.rows, arguments.rows_per_share),
                      arguments, stream);
}

}  // namespace blockdraft::kernels
