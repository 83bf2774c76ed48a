// Kernels that quantise a bf16 matrix, or its transpose, to FP8.
#include "kernels/gemm/quantise.cuh"

namespace blockdraft::kernels {
namespace {

__global__ void __launch_bounds__(kMaxQuantiseThreads) quantise_kernel(Quantise a) {
  const Bf16* row = a.x + blockIdx.x * a.row_stride;
  quantise_row(a.out, a.width, [&](int column) { return load_packed(row + column); });
}

// A block takes a square tile, and each thread 8 x 8 values of it. A warp covers 64 rows of 32 columns, so that both
// its reads and its transposed writes come in runs of 64 bytes.
constexpr int kTile = 128;
constexpr int kTileThreads = 256;
constexpr int kTilesPerPeak = 4;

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

__global__ void __launch_bounds__(kTileThreads) column_peaks_kernel(QuantiseColumns a) {
  Floats peaks{};
  int64_t column = 0;
#pragma unroll 1
  for (int tile = 0; tile < kTilesPerPeak; ++tile) {
    const Patch patch = load_patch(a, blockIdx.y * kTilesPerPeak + tile);
    column = patch.column;
#pragma unroll
    for (const Packed& packed : patch.lines) {
      const Floats line = to_floats(packed);
      peaks = each([&](int j) { return fmaxf(peaks[j], fabsf(line[j])); });
    }
  }
  const int mine = threadIdx.x % kVectorSize;
  float peak = 0;
#pragma unroll
  for (int j = 0; j < kVectorSize; ++j) {
    const float of_column = reduce_lanes(peaks[j], Max{}, kVectorSize);
    if (j == mine) peak = of_column;
  }
  // Magnitudes order as their bits do, and a maximum does not depend on the order of arrival.
  if (column < a.width) atomicMax(reinterpret_cast<int*>(a.peaks + column + mine), __float_as_int(peak));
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
  const dim3 tiles(ceil_div(arguments.width, kTile), ceil_div(arguments.padded_rows, kTile));
  launch(column_peaks_kernel, dim3(tiles.x, ceil_div(tiles.y, kTilesPerPeak)), kTileThreads, 0, stream, arguments);
  launch(quantise_columns_kernel, tiles, kTileThreads, 0, stream, arguments);
}

}  // namespace blockdraft::kernels
