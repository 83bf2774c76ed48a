// Kernels that quantise a bf16 matrix, or its transpose, to FP8.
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

// A block takes a square tile, and each thread 8 x 8 values of it. A warp covers 64 rows of 32 columns, so that both
// its reads and its transposed writes come in runs of 64 bytes.
constexpr int kTile = 128;
constexpr int kTileThreads = 256;

struct Patch {
  int64_t row;
  int64_t column;
  Packed lines[kVectorSize];
};

__device__ Patch load_patch(const QuantiseColumns& a, int64_t tile_row) {
  const int lane = threadIdx.x % 32;
  const int warp = threadIdx.x / 32;
  Patch patch{.row = tile_row * kTile + (warp / 4 * 8 + lane % 8) * kVectorSize,
              .column = blockIdx.x * kTile + (warp % 4 * 4 + lane / 8) * kVectorSize};
#pragma unroll
  for (int i = 0; i < kVectorSize; ++i) {
    const bool inside = patch.row + i < a.rows && patch.column < a.width;
    patch.lines[i] = inside ? load_packed(a.x + (patch.row + i) * a.row_stride + patch.column) : Packed{};
  }
  return patch;
}

__global__ void __launch_bounds__(kTileThreads) quantise_columns_kernel(QuantiseColumns a) {
  const Patch patch = load_patch(a, gridDim.y - 1 - blockIdx.y);  // the last rows may still be in the cache
  if (patch.row >= a.padded_rows || patch.column >= a.width) return;
  const Floats peaks = load(a.peaks + patch.column);
#pragma unroll
  for (int j = 0; j < kVectorSize; ++j) {
    const float scale = scale_for(peaks[j]);
    if (patch.row == 0) a.scales[patch.column + j] = scale;
    store_fp8(a.values + (patch.column + j) * a.padded_rows + patch.row,
              each([&](int i) { return to_floats(patch.lines[i])[j]; }), 1 / scale);
  }
}

}  // namespace

void run(const Quantise& arguments, Stream stream) {
  launch(quantise_kernel, arguments.rows, quantise_row_threads(arguments.width), quantise_row_bytes(arguments.width),
         stream, arguments);
}

void run(const QuantiseColumns& arguments, Stream stream) {
  const auto squares = [&](int side) {
    return dim3(ceil_div(arguments.width, side), ceil_div(arguments.padded_rows, side));
  };
  launch(column_peaks_kernel, squares(kPeakThreads), kPeakThreads, 0, stream, arguments);
  launch(quantise_columns_kernel, squares(kTile), kTileThreads, 0, stream, arguments);
}

}  // namespace blockdraft::kernels
