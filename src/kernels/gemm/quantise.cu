// Kernels that quantise a bf16 matrix, or its transpose, to FP8.
#include "kernels/common/ptx.cuh"
#include "kernels/gemm/quantise.cuh"

namespace blockdraft::kernels {
namespace {

__global__ void __launch_bounds__(kMaxQuantiseThreads) quantise_kernel(Quantise a) {
  const Bf16* row = a.x + blockIdx.x * a.row_stride;
  quantise_row(a.out, a.width, [&](int column) { return load_packed(row + column); });
}

// A block takes a square of kPeakThreads rows and columns. Each warp takes whole rows of it, a batch at a time.
constexpr int kPeakThreads = 32 * kVectorSize;
constexpr int kPeakWarps = kPeakThreads / 32;
constexpr int kPeakBatch = 8;

__global__ void __launch_bounds__(kPeakThreads, 4) column_peaks_kernel(QuantiseColumns a) {
  __shared__ Floats of_warps[kPeakWarps][32];
  const int warp = threadIdx.x / 32;
  const int64_t first_column = int64_t{blockIdx.x} * kPeakThreads;
  // Threads past an edge read the last row or vector again.
  const Bf16* own = a.x + min(first_column + threadIdx.x % 32 * kVectorSize, a.width - kVectorSize);
  const int last_row = a.rows - 1;
  Peaks peaks;
#pragma unroll 1
  for (int offset = warp * kPeakBatch; offset < kPeakThreads; offset += kPeakWarps * kPeakBatch) {
    const int first_row = blockIdx.y * kPeakThreads + offset;
    Packed batch[kPeakBatch];
#pragma unroll
    for (int i = 0; i < kPeakBatch; ++i) batch[i] = load_packed(own + min(first_row + i, last_row) * a.row_stride);
#pragma unroll
    for (const Packed& vector : batch) peaks.meet(vector);
  }
  of_warps[warp][threadIdx.x % 32] = each([&](int j) { return peaks[j]; });
  __syncthreads();
  float peak = 0;
  for (const auto& of_warp : of_warps)
    peak = fmaxf(peak, of_warp[threadIdx.x / kVectorSize][threadIdx.x % kVectorSize]);
  // Magnitudes order as their bits do, and a maximum does not depend on the order of arrival.
  const int64_t column = first_column + threadIdx.x;
  if (column < a.width) atomicMax(reinterpret_cast<int*>(a.peaks + column), __float_as_int(peak));
}

constexpr int kTileRows = 128;
constexpr int kTileThreads = 256;

/// A thread's 8 rows of 16 bytes. A block takes a tile of 16 x 16 patches, and a warp 8 x 4 of them, so that both its
/// reads and its transposed writes come in runs of 64 bytes. The last rows come first, as they may still be in the
/// cache.
template <class Value>
struct Patch {
  static constexpr int kColumns = sizeof(Packed) / sizeof(Value);

  int64_t row = (gridDim.y - 1 - blockIdx.y) * kTileRows + (threadIdx.x / 128 * 8 + threadIdx.x % 8) * kVectorSize;
  int64_t column = (blockIdx.x * 16 + threadIdx.x % 128 / 8) * kColumns;
  Packed lines[kVectorSize];

  __device__ Patch(const Value* matrix, int64_t row_stride, int64_t rows, int64_t width) {
#pragma unroll
    for (int i = 0; i < kVectorSize; ++i) {
      const bool inside = row + i < rows && column < width;
      lines[i] = inside ? *reinterpret_cast<const Packed*>(matrix + (row + i) * row_stride + column) : Packed{};
    }
  }

  static dim3 tiles(int64_t rows, int64_t width) {
    return dim3(ceil_div(width, 16 * kColumns), ceil_div(rows, kTileRows));
  }
};

__global__ void __launch_bounds__(kTileThreads) quantise_columns_kernel(QuantiseColumns a) {
  const Patch patch(a.x, a.row_stride, a.rows, a.width);
  if (patch.row >= a.padded_rows || patch.column >= a.width) return;
  const Floats scales = a.common_scale != nullptr
                            ? each([scale = *a.common_scale](int /*j*/) { return scale; })
                            : each([peaks = load(a.peaks + patch.column)](int j) { return scale_for(peaks[j]); });
#pragma unroll
  for (int j = 0; j < kVectorSize; ++j) {
    if (patch.row == 0) a.scales[patch.column + j] = scales[j];
    store_fp8(a.values + (patch.column + j) * a.padded_rows + patch.row,
              each([&](int i) { return to_floats(patch.lines[i])[j]; }), 1 / scales[j]);
  }
}

constexpr int kBalanceThreads = 1024;

__global__ void __launch_bounds__(kBalanceThreads) balance_scales_kernel(BalanceScales a) {
  const auto mean_scale = [&](int64_t row) {
    return fast_reciprocal(rsqrtf(a.left_scales[row]) * rsqrtf(a.right_scales[row]));
  };
  float largest = 0;
#pragma unroll 8
  for (int64_t row = threadIdx.x; row < a.rows; row += kBalanceThreads) largest = fmaxf(largest, mean_scale(row));
  largest = reduce_block(largest, Max{});
  if (threadIdx.x == 0) *a.common_scale = largest;
#pragma unroll 8
  for (int64_t row = threadIdx.x; row < a.rows; row += kBalanceThreads) {
    // The quotient is approximate, and just above 1 it would make the codes overflow.
    const float share = fminf(fmaxf(__fdividef(mean_scale(row), largest), kSmallestPeak), 1);
    const float next_power_of_two = __uint_as_float((__float_as_uint(share) + 0x7fffffU) & 0x7f800000U);
    a.left_factors[row] = share * (share * fast_reciprocal(next_power_of_two));
    a.right_factors[row] = next_power_of_two;
  }
}

/// Codes 2 * pair and 2 * pair + 1 of the sixteen.
__device__ float2 decode_pair(const Packed& codes, int pair) {
  const uint32_t words[] = {codes.x, codes.y, codes.z, codes.w};
  return __half22float2(__nv_cvt_fp8x2_to_halfraw2(words[pair / 2] >> pair % 2 * 16, __NV_E4M3));
}

__global__ void __launch_bounds__(kTileThreads) transpose_codes_kernel(TransposeCodes a) {
  const Patch patch(a.codes, a.width, a.rows, a.width);
  if (patch.row >= a.padded_rows || patch.column >= a.width) return;
  const Floats factors = each([&](int i) { return a.factors[min(patch.row + i, a.rows - 1)]; });
#pragma unroll
  for (int j = 0; j < patch.kColumns; ++j) {
    const Floats column = each([&](int i) {
      const float2 pair = decode_pair(patch.lines[i], j / 2);
      return (j % 2 == 0 ? pair.x : pair.y) * factors[i];
    });
    store_fp8(a.values + (patch.column + j) * a.padded_rows + patch.row, column, 1);
  }
  if (patch.row > 0) return;
  for (int j = 0; j < patch.kColumns; ++j) a.scales[patch.column + j] = *a.common_scale;
}

}  // namespace

void run(const Quantise& arguments, Stream stream) {
  launch(quantise_kernel, arguments.rows, quantise_row_threads(arguments.width), quantise_row_bytes(arguments.width),
         stream, arguments);
}

void run(const QuantiseColumns& a, Stream stream) {
  const dim3 squares(ceil_div(a.width, kPeakThreads), ceil_div(a.padded_rows, kPeakThreads));
  if (a.common_scale == nullptr) launch(column_peaks_kernel, squares, kPeakThreads, 0, stream, a);
  launch(quantise_columns_kernel, Patch<Bf16>::tiles(a.padded_rows, a.width), kTileThreads, 0, stream, a);
}

void run(const BalanceScales& arguments, Stream stream) {
  launch(balance_scales_kernel, 1, kBalanceThreads, 0, stream, arguments);
}

void run(const TransposeCodes& a, Stream stream) {
  launch(transpose_codes_kernel, Patch<Fp8>::tiles(a.padded_rows, a.width), kTileThreads, 0, stream, a);
}

}  // namespace blockdraft::kernels
