// A segment is a run of equal ids. A thread takes one vector of columns in one tile of ids, so a frequent id is spread
// over many threads. Each kernel has one writer for each row of the table, and sums in the order of the ids.
#include "base/arithmetic.h"
#include "kernels/common/vector.cuh"
#include "kernels/rowwise/embedding_gradient.h"

namespace blockdraft::kernels {
namespace {

constexpr int kThreads = 128;

struct Place {
  int tile;
  int column;
};

__device__ Place own_place(int width) {
  const int thread = blockIdx.x * kThreads + threadIdx.x;
  const int vectors = width / kVectorSize;
  return {thread / vectors, thread % vectors * kVectorSize};
}

__device__ void add_to(float* destination, const Floats& values) {
  const Floats before = load(destination);
  store(destination, each([&](int j) { return before[j] + values[j]; }));
}

/// Segments that begin in the tile go to the table, and one that continues from the tile before to the partials.
__global__ void __launch_bounds__(kThreads) embedding_gradient_kernel(EmbeddingGradient a) {
  const Place own = own_place(a.width);
  const int first = own.tile * kIdsPerTile;
  if (first >= a.count) return;
  const int end = min(first + kIdsPerTile, a.count);
  const int continued = first > 0 ? a.ids[first - 1] : -1;
  Floats sum{};
  for (int i = first; i < end; ++i) {
    const int id = a.ids[i];
    if (id < 0) continue;
    const auto source = static_cast<int>(a.order[i]);
    const float weight = a.weights[source];
    const Floats row = load(a.rows + int64_t{source / a.ids_per_row} * a.width + own.column);
    sum = each([&](int j) { return sum[j] + weight * row[j]; });
    if (i + 1 < end && a.ids[i + 1] == id) continue;
    if (id == continued) {
      store(a.partials + int64_t{own.tile} * a.width + own.column, sum);
    } else {
      add_to(a.table + int64_t{id} * a.width + own.column, sum);
    }
    sum = {};
  }
}

/// The tile in which a segment begins adds the partials of the tiles into which it continues.
__global__ void __launch_bounds__(kThreads) embedding_gradient_partials_kernel(EmbeddingGradient a) {
  const Place own = own_place(a.width);
  const int first = own.tile * kIdsPerTile;
  const int next = first + kIdsPerTile;
  if (next >= a.count) return;
  const int id = a.ids[next];
  if (id < 0 || a.ids[next - 1] != id || (first > 0 && a.ids[first - 1] == id)) return;

  // Knowing the last tile beforehand lets the loads below overlap.
  int last = own.tile + 1;
  for (int beyond = (a.count + kIdsPerTile - 1) / kIdsPerTile; beyond - last > 1;) {
    const int middle = (last + beyond) / 2;
    (a.ids[middle * kIdsPerTile] == id ? last : beyond) = middle;
  }
  Floats sum{};
#pragma unroll 8
  for (int tile = own.tile + 1; tile <= last; ++tile) {
    const Floats partial = load(a.partials + int64_t{tile} * a.width + own.column);
    sum = each([&](int j) { return sum[j] + partial[j]; });
  }
  add_to(a.table + int64_t{id} * a.width + own.column, sum);
}

}  // namespace

void run(const EmbeddingGradient& arguments, Stream stream) {
  const int64_t blocks = ceil_div(ceil_div(arguments.count, kIdsPerTile) * (arguments.width / kVectorSize), kThreads);
  launch(embedding_gradient_kernel, blocks, kThreads, 0, stream, arguments);
  launch(embedding_gradient_partials_kernel, blocks, kThreads, 0, stream, arguments);
}

}  // namespace blockdraft::kernels
