// Kernels that append keys and values to the cache, copy them out of it, and compact a tree to its accepted path.
#include "kernels/common/early_launch.cuh"
#include "kernels/decode/kv_cache.h"

namespace blockdraft::kernels {
namespace {

constexpr int kThreads = 128;
constexpr int kVectorSize = 8;  // elements that a thread moves at once

__device__ void copy_vector(Bf16* to, const Bf16* from) {
  *reinterpret_cast<uint4*>(to) = *reinterpret_cast<const uint4*>(from);
}

/// Grid: rows, keys or values.
__global__ void __launch_bounds__(kThreads) store_kernel(const StoreKeyValues a) {
  begin_in_turn();
  const int row = blockIdx.x;
  const int sequence = row / a.width;
  const int position = a.lengths[sequence] + row % a.width;
  Bf16* plane = a.layer + blockIdx.y * a.layout.plane();
  const Bf16* source = blockIdx.y == 0 ? a.keys + row * a.key_stride : a.values + row * a.value_stride;
  const int size = a.layout.head_size;
  for (int i = threadIdx.x * kVectorSize; i < a.layout.kv_heads * size; i += kThreads * kVectorSize) {
    copy_vector(plane + a.layout.offset(a.sequences[sequence], i / size, position) + i % size, source + i);
  }
}

/// Grid: tokens.
__global__ void __launch_bounds__(kThreads) read_kernel(const ReadKeyValues a) {
  const int64_t token = blockIdx.x;
  const int size = a.layout.head_size;
  const int width = a.layout.kv_heads * size;
  for (int i = threadIdx.x * kVectorSize; i < width; i += kThreads * kVectorSize) {
    const Bf16* key = a.layer + a.layout.offset(a.sequences[token], i / size, a.positions[token]) + i % size;
    copy_vector(a.keys + token * width + i, key);
    copy_vector(a.values + token * width + i, key + a.layout.plane());
  }
}

/// Grid: sequences, layers' keys or values. Nodes ascend along a path, so no row is overwritten before it is moved.
__global__ void __launch_bounds__(kThreads) keep_path_kernel(const KeepPath a) {
  const int sequence = blockIdx.x;
  const int32_t* path = a.paths + sequence * kPathLength;
  Bf16* plane = a.cache + blockIdx.y * a.layout.plane();
  const int size = a.layout.head_size;
  for (int i = threadIdx.x * kVectorSize; i < a.layout.kv_heads * size; i += kThreads * kVectorSize) {
    const auto at = [&](int node) {
      return plane + a.layout.offset(a.sequences[sequence], i / size, a.lengths[sequence] + node) + i % size;
    };
    for (int depth = 1; depth < kPathLength && path[depth] >= 0; ++depth) {
      if (path[depth] != depth) copy_vector(at(depth), at(path[depth]));
    }
  }
}

}  // namespace

void run(const StoreKeyValues& arguments, Stream stream) {
  launch_early(store_kernel, dim3(arguments.batch_size * arguments.width, 2), kThreads, 0, stream, arguments);
}

void run(const ReadKeyValues& arguments, Stream stream) {
  launch(read_kernel, dim3(arguments.tokens), kThreads, 0, stream, arguments);
}

void run(const KeepPath& arguments, Stream stream) {
  launch(keep_path_kernel, dim3(arguments.batch_size, 2 * arguments.layers), kThreads, 0, stream, arguments);
}

}  // namespace blockdraft::kernels
