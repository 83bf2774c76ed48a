// Normalises, casts and mirrors batches of matrices. Except in mirroring, a row of the grid loops over one matrix.
#include <algorithm>

#include <cuda_fp16.h>

#include "base/arithmetic.h"
#include "kernels/common/reduce.cuh"
#include "kernels/common/vector.cuh"
#include "kernels/optim/orthogonalise.h"

namespace blockdraft::kernels {
namespace {

constexpr int kThreads = kMaxNormPartials;
constexpr int kLeastVectorsPerThread = 4;

struct alignas(16) Halves {
  Fp16 values[kVectorSize];
};

using kernels::load;
using kernels::store;

__device__ Floats load(const Fp16* source) {
  const Halves halves = *reinterpret_cast<const Halves*>(source);
  return each([&](int j) { return __half2float(halves.values[j]); });
}

__device__ void store(Fp16* destination, const Floats& floats) {
  Halves halves;
#pragma unroll
  for (int j = 0; j < kVectorSize; ++j) halves.values[j] = __float2half(floats[j]);
  *reinterpret_cast<Halves*>(destination) = halves;
}

dim3 grid_for(int64_t size, int batch) {
  const int64_t blocks = ceil_div(size / kVectorSize, int64_t{kThreads} * kLeastVectorsPerThread);
  return dim3(std::min<int64_t>(blocks, kMaxNormPartials), batch);
}

__device__ int64_t first_of_thread() { return (int64_t{blockIdx.x} * kThreads + threadIdx.x) * kVectorSize; }
__device__ int64_t values_per_pass() { return int64_t{gridDim.x} * kThreads * kVectorSize; }

template <class T>
__device__ void write_partial(const T* values, int64_t size, float* partials) {
  float sum = 0;
#pragma unroll 4
  for (int64_t first = first_of_thread(); first < size; first += values_per_pass()) {
    const Floats vector = load(values + first);
    sum += dot(vector, vector);
  }
  sum = reduce_block(sum, Sum{});
  if (threadIdx.x == 0) partials[blockIdx.y * kMaxNormPartials + blockIdx.x] = sum;
}

/// The partials were written by a grid of the same shape.
__device__ float norm_from(const float* partials) {
  return sqrtf(
      reduce_block(threadIdx.x < gridDim.x ? partials[blockIdx.y * kMaxNormPartials + threadIdx.x] : 0.F, Sum{}));
}

/// `to` may be `from`. A thread loads two vectors before it stores either, to keep more loads in flight.
template <class From, class To>
__device__ void copy_scaled(const From* from, To* to, int64_t size, float factor) {
  for (int64_t first = first_of_thread(); first < size; first += 2 * values_per_pass()) {
    const int64_t second = first + values_per_pass();
    const Floats one = load(from + first);
    const Floats other = second < size ? load(from + second) : one;
    store(to + first, each([&](int j) { return one[j] * factor; }));
    if (second < size) store(to + second, each([&](int j) { return other[j] * factor; }));
  }
}

__global__ void matrix_norms_kernel(const __grid_constant__ StackNormalised a) {
  write_partial(a.matrices[blockIdx.y], a.size, a.partials);
}

__global__ void stack_kernel(const __grid_constant__ StackNormalised a) {
  const float factor = a.norm / fmaxf(norm_from(a.partials), a.least_norm);
  copy_scaled(a.matrices[blockIdx.y], a.stack + blockIdx.y * a.size, a.size, factor);
}

__global__ void gram_norms_kernel(NormaliseByGram a) {
  write_partial(a.gram + blockIdx.y * a.gram_size, a.gram_size, a.partials);
}

__global__ void normalise_by_gram_kernel(NormaliseByGram a) {
  const float factor = a.norm / fmaxf(norm_from(a.partials), a.least_norm);
  Fp16* gram = a.gram + blockIdx.y * a.gram_size;
  Fp16* matrix = a.stack + blockIdx.y * a.size;
  copy_scaled(gram, gram, a.gram_size, factor);
  copy_scaled(matrix, matrix, a.size, sqrtf(factor));
}

__global__ void unstack_kernel(const __grid_constant__ Unstack a) {
  copy_scaled(a.stack + blockIdx.y * a.size, a.matrices[blockIdx.y], a.size, a.factor);
}

/// A thread block reads the tile at (top, left), and writes the one at (left, top).
__global__ void mirror_blocks_kernel(MirrorBlocks a) {
  constexpr int kVectorsPerRow = kMirrorTile / kVectorSize;
  __shared__ float tile[kMirrorTile][kMirrorTile + 1];
  const int top = blockIdx.y * kMirrorTile;
  const int left = blockIdx.x * kMirrorTile;
  if (left / a.block <= top / a.block) return;
  Fp16* square = a.squares + int64_t{blockIdx.z} * a.order * a.order;
  const int column = threadIdx.x % kVectorsPerRow * kVectorSize;
#pragma unroll
  for (int pass = 0; pass < kMirrorTile; pass += kThreads / kVectorsPerRow) {
    const int row = pass + threadIdx.x / kVectorsPerRow;
    const Floats vector =
        left + column < a.order ? load(square + int64_t{top + row} * a.order + left + column) : Floats{};
#pragma unroll
    for (int j = 0; j < kVectorSize; ++j) tile[row][column + j] = vector[j];
  }
  __syncthreads();
#pragma unroll
  for (int pass = 0; pass < kMirrorTile; pass += kThreads / kVectorsPerRow) {
    const int row = pass + threadIdx.x / kVectorsPerRow;
    if (left + row >= a.order) return;
    store(square + int64_t{left + row} * a.order + top + column, each([&](int j) { return tile[column + j][row]; }));
  }
}

}  // namespace

void run(const StackNormalised& arguments, Stream stream) {
  const dim3 grid = grid_for(arguments.size, arguments.batch);
  launch(matrix_norms_kernel, grid, kThreads, 0, stream, arguments);
  launch(stack_kernel, grid, kThreads, 0, stream, arguments);
}

void run(const NormaliseByGram& arguments, Stream stream) {
  const dim3 grid = grid_for(arguments.size, arguments.batch);
  launch(gram_norms_kernel, grid, kThreads, 0, stream, arguments);
  launch(normalise_by_gram_kernel, grid, kThreads, 0, stream, arguments);
}

void run(const MirrorBlocks& arguments, Stream stream) {
  const int64_t tiles = ceil_div(arguments.order, kMirrorTile);
  launch(mirror_blocks_kernel, dim3(tiles, tiles, arguments.batch), kThreads, 0, stream, arguments);
}

void run(const Unstack& arguments, Stream stream) {
  launch(unstack_kernel, grid_for(arguments.size, arguments.batch), kThreads, 0, stream, arguments);
}

}  // namespace blockdraft::kernels
