// Residual add with RMSNorm, forward and backward. A thread block holds a row in registers, so each value is read once.
#include "kernels/common/early_launch.cuh"
#include "kernels/gemm/quantise.cuh"
#include "kernels/rowwise/norm.cuh"

namespace blockdraft::kernels {
namespace {

constexpr int kVectors = 2;  // of each thread
constexpr int kMaxThreads = kMaxNormWidth / (kVectors * kVectorSize);

int threads_for(int64_t width) { return round_up(ceil_div(width, kVectors * kVectorSize), 32); }

__device__ int column_of(int vector) { return (vector * blockDim.x + threadIdx.x) * kVectorSize; }

/// This thread's part of a row; zeros past its end, and where there is no matrix.
struct Part {
  Packed vectors[kVectors];

  __device__ Part(const Bf16* matrix, int64_t row, int width) {
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      const bool present = matrix != nullptr && column_of(i) < width;
      vectors[i] = present ? load_packed(matrix + row * width + column_of(i)) : Packed{};
    }
  }

  __device__ Floats operator[](int i) const { return to_floats(vectors[i]); }

  __device__ void write(Bf16* matrix, int64_t row, int width) const {
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      if (column_of(i) < width) store(matrix + row * width + column_of(i), vectors[i]);
    }
  }

  __device__ void write(const QuantisedRows& out, int64_t row, int width) const {
    if (out.block_stride != 0) {
#pragma unroll
      for (int i = 0; i < kVectors; ++i) store_block_scaled(out, row, column_of(i), width, vectors[i]);
      return;
    }
    Peaks peaks;
#pragma unroll
    for (const Packed& vector : vectors) peaks.meet(vector);
    const float scale = scale_for(peaks.largest_of_block());
    if (threadIdx.x == 0) out.scales[row] = scale;
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      if (column_of(i) < width) store_fp8(out.values + row * width + column_of(i), (*this)[i], 1 / scale);
    }
  }
};

__device__ float inverse_rms_of(const Part& x, int width, float eps) {
  float squares = 0;
#pragma unroll
  for (int i = 0; i < kVectors; ++i) squares += dot(x[i], x[i]);
  return rsqrtf(reduce_block(squares, Sum{}) / width + eps);
}

__global__ void __launch_bounds__(kMaxThreads, 3) add_rms_norm_kernel(AddRmsNorm a) {
  begin_in_turn();
  const int64_t row = blockIdx.x;
  const int width = a.width;
  Part x(a.x, row, width);
  const Part update(a.update, row, width);
  const Part weight(a.gain.weight, 0, width);
  if (a.update != nullptr) {
#pragma unroll
    for (int i = 0; i < kVectors; ++i) x.vectors[i] = to_bf16(each([&](int j) { return x[i][j] + update[i][j]; }));
    x.write(a.sum, row, width);
  }
  const float inverse_rms = inverse_rms_of(x, width, a.gain.eps);
#pragma unroll
  for (int i = 0; i < kVectors; ++i) {
    x.vectors[i] = apply_gain(a.gain, factors_of(a.gain, weight.vectors[i]), x[i], inverse_rms);
  }
  if (a.out != nullptr) x.write(a.out, row, width);
  if (a.quantised.values != nullptr) x.write(a.quantised, row, width);
}

__global__ void __launch_bounds__(kMaxThreads) add_rms_norm_backward_kernel(AddRmsNormBackward a) {
  const int width = a.width;
  const Part weight(a.gain.weight, 0, width);
  Floats grad_gain[kVectors] = {};
  for (int64_t row = blockIdx.x; row < a.rows; row += gridDim.x) {
    const Part x(a.sum, row, width);
    const Part grad_out(a.grad_out, row, width);
    Part grad_x(a.grad_sum, row, width);
    const float inverse_rms = inverse_rms_of(x, width, a.gain.eps);
    float along_unit = 0;
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      const Floats share = each([&](int j) { return grad_out[i][j] * x[i][j] * inverse_rms; });
      grad_gain[i] = each([&](int j) { return grad_gain[i][j] + share[j]; });
      along_unit += dot(share, factors_of(a.gain, weight.vectors[i]));
    }
    const float along_x = reduce_block(along_unit, Sum{}) / width * inverse_rms;
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      const Floats factors = factors_of(a.gain, weight.vectors[i]);
      grad_x.vectors[i] = to_bf16(
          each([&](int j) { return grad_x[i][j] + (grad_out[i][j] * factors[j] - x[i][j] * along_x) * inverse_rms; }));
    }
    grad_x.write(a.grad_x, row, width);
  }
#pragma unroll
  for (int i = 0; i < kVectors; ++i) {
    if (column_of(i) < width) store(a.grad_gain + blockIdx.x * a.width + column_of(i), grad_gain[i]);
  }
}

}  // namespace

void run(const AddRmsNorm& arguments, Stream stream) {
  launch_early(add_rms_norm_kernel, arguments.rows, threads_for(arguments.width), 0, stream, arguments);
}

void run(const AddRmsNormBackward& arguments, Stream stream) {
  launch(add_rms_norm_backward_kernel, arguments.blocks, threads_for(arguments.width), 0, stream, arguments);
}

}  // namespace blockdraft::kernels
