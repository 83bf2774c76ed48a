// Device functions with which a kernel writes its result in FP8, ready for the next GEMM.
#pragma once

#include <algorithm>

#include <cuda_fp8.h>

#include "base/arithmetic.h"
#include "kernels/common/reduce.cuh"
#include "kernels/common/vector.cuh"
#include "kernels/gemm/quantise.h"

namespace blockdraft::kernels {

/// The largest magnitude at each place of some vectors. It stays in bf16, where one instruction compares two values.
struct Peaks {
  __nv_bfloat162 pairs[kVectorSize / 2] = {};

  __device__ Peaks& meet(Packed vector) {
    __nv_bfloat162 met[kVectorSize / 2];
    memcpy(static_cast<void*>(met), &vector, sizeof(met));
#pragma unroll
    for (int i = 0; i < kVectorSize / 2; ++i) pairs[i] = __hmax2(pairs[i], __habs2(met[i]));
    return *this;
  }

  __device__ float operator[](int j) const {
    return j % 2 == 0 ? __low2float(pairs[j / 2]) : __high2float(pairs[j / 2]);
  }

  __device__ float largest() const {
    const __nv_bfloat162 pair = __hmax2(__hmax2(pairs[0], pairs[1]), __hmax2(pairs[2], pairs[3]));
    return fmaxf(__low2float(pair), __high2float(pair));
  }

  /// Over a thread block, which may ask once. Magnitudes order as their bits do.
  __device__ float largest_of_block() const {
    __shared__ unsigned of_warp[32];
    const unsigned lane = threadIdx.x % 32;
    const unsigned own = __reduce_max_sync(kAllLanes, __float_as_uint(largest()));
    if (lane == 0) of_warp[threadIdx.x / 32] = own;
    __syncthreads();
    return __uint_as_float(__reduce_max_sync(kAllLanes, lane < blockDim.x / 32 ? of_warp[lane] : 0));
  }
};

__device__ inline float scale_for(float peak) { return fmaxf(peak, kSmallestPeak) * (1 / kFp8Max); }

/// The codes of four values, each times `factor`.
__device__ inline uint32_t four_codes(const float* values, float factor) {
  const auto pair = [&](int i) -> uint32_t {
    return __nv_cvt_float2_to_fp8x2({values[i] * factor, values[i + 1] * factor}, __NV_SATFINITE, __NV_E4M3);
  };
  return pair(0) | pair(2) << 16;
}

__device__ inline void store_fp8(Fp8* destination, const Floats& values, float factor) {
  *reinterpret_cast<uint2*>(destination) = {four_codes(values.values, factor), four_codes(values.values + 4, factor)};
}

__device__ inline float& block_scale(const QuantisedRows& out, int64_t row, int column) {
  return out.scales[column / kScaleBlock * out.block_stride + row];
}

/// For scales per block. Whole warps call this, with neighbouring columns; those past `width` write nothing.
__device__ inline void store_block_scaled(const QuantisedRows& out, int64_t row, int column, int width, Packed values) {
  const float scale = scale_for(reduce_lanes(Peaks().meet(values).largest(), Max{}, kScaleBlock / kVectorSize));
  if (column >= width) return;
  if (column % kScaleBlock == 0) block_scale(out, row, column) = scale;
  store_fp8(out.values + row * width + column, to_floats(values), 1 / scale);
}

constexpr int kQuantiseBatch = 2;  // vectors that a thread of quantise_row has in flight
constexpr int kMaxQuantiseThreads = 512;

inline int quantise_row_threads(int64_t width) {
  const int64_t batches = ceil_div(width, kVectorSize * kQuantiseBatch);
  return round_up(ceil_div(batches, ceil_div(batches, kMaxQuantiseThreads)), 32);
}

/// The shared memory that a PendingRow needs. Asking for more than 48 KB sets an attribute of the kernel, which all
/// host threads share, so every such launch asks for the same size.
inline int quantise_row_bytes(int64_t width) {
  return (width <= 23 * 1024 ? width : kMaxQuantisedWidth) * sizeof(Bf16);
}
static_assert(kMaxQuantisedWidth * sizeof(Bf16) + 1024 <= kPortableSharedBytes);

/// Row blockIdx.x, which waits in shared memory until its scale is known.
class PendingRow {
 public:
  __device__ void put(int column, Packed vector) {
    vectors_[column / kVectorSize] = vector;
    peaks_.meet(vector);
  }

  /// The whole block calls this.
  __device__ void write(const QuantisedRows& out, int width) const {
    const int64_t row = blockIdx.x;
    const float scale = scale_for(peaks_.largest_of_block());
    if (threadIdx.x == 0) out.scales[row] = scale;
    for (int column = threadIdx.x * kVectorSize; column < width; column += blockDim.x * kVectorSize) {
      store_fp8(out.values + row * width + column, to_floats(vectors_[column / kVectorSize]), 1 / scale);
    }
  }

 private:
  Packed* vectors_ = &shared_memory<Packed>();
  Peaks peaks_;
};

/// The block quantises row blockIdx.x, whose vectors `vector_at(column)` gives as Packed.
template <class Source>
__device__ void quantise_row(const QuantisedRows& out, int width, Source vector_at) {
  const int step = blockDim.x * kVectorSize;
  PendingRow pending;
  for (int start = 0; start < width; start += kQuantiseBatch * step) {
    const int first = start + threadIdx.x * kVectorSize;
    Packed batch[kQuantiseBatch];
#pragma unroll
    for (int i = 0; i < kQuantiseBatch; ++i) batch[i] = vector_at(first + i * step < width ? first + i * step : 0);
#pragma unroll
    for (int i = 0; i < kQuantiseBatch; ++i) {
      const int column = first + i * step;
      if (out.block_stride != 0) {
        store_block_scaled(out, blockIdx.x, column, width, batch[i]);
      } else if (column < width) {
        pending.put(column, batch[i]);
      }
    }
  }
  if (out.block_stride == 0) pending.write(out, width);
}

}  // namespace blockdraft::kernels
