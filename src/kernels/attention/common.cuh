// Loads, stores and launches that the attention kernels share. Scores are scaled by log2(e), so that softmax uses exp2.
#pragma once

#include <algorithm>
#include <type_traits>

#include "kernels/attention/heads.h"
#include "kernels/common/pipeline.cuh"

namespace blockdraft::kernels::attention {

constexpr int kRows = kComputeThreads / 32 * 16;  // of a thread block's result

template <class Mma>
constexpr bool kOnHopper = std::is_same_v<Mma, WarpgroupMma>;

template <class Mma, int Stages, int Lag = 0>
using PipelineFor = std::conditional_t<kOnHopper<Mma>, SpecializedPipeline<Stages, Lag>, LockstepPipeline<Stages, Lag>>;

template <int D>
constexpr float kScale = kScale<D / 4> / 2;  // 1 / sqrt(D)
template <>
inline constexpr float kScale<64> = 0.125F;
template <>
inline constexpr float kScale<128> = 0.08838834764831845F;
template <int D>
constexpr float kScaleToBase2 = kScale<D> * kLog2E;

__host__ __device__ inline int tiles_of(int count, int tile) { return (count + tile - 1) / tile; }

__device__ inline bool contains(Span span, int index) { return span.first <= index && index < span.end; }
__device__ inline bool contains(Span span, Span part) { return span.first <= part.first && part.end <= span.end; }

template <int D, class T>
__device__ T* head_at(const Heads<T>& heads, int token, int head) {
  return heads.data + token * heads.token_stride + head * D;
}

template <int Threads, int Rows, int D>
__device__ void fetch(Tile<Rows, D>& tile, const Heads<const Bf16>& heads, Span tokens, int head) {
  tile.template fetch<Threads>(head_at<D>(heads, tokens.first, head), heads.token_stride, tokens.end - tokens.first);
}

/// Calls `visit(element, half, column)` for this thread's elements. `half` is 0 in its upper row and 1 in its lower.
template <int N, class Visit>
__device__ void for_each(Accumulator<N>& sums, Visit visit) {
#pragma unroll
  for (int i = 0; i < N / 8; ++i) {
#pragma unroll
    for (int j = 0; j < 4; ++j) visit(sums.values[i][j], j / 2, Accumulator<N>::column(i, j));
  }
}

/// The same over two matrices: `visit(element, other element, half, column)`.
template <int N, class Visit>
__device__ void for_each(Accumulator<N>& sums, const Accumulator<N>& others, Visit visit) {
#pragma unroll
  for (int i = 0; i < N / 8; ++i) {
#pragma unroll
    for (int j = 0; j < 4; ++j) visit(sums.values[i][j], others.values[i][j], j / 2, Accumulator<N>::column(i, j));
  }
}

/// Transposes a 4 x 4 matrix of words among the four lanes of a row. It turns an operand's pairs into runs of 16
/// bytes, and back.
__device__ inline uint4 transpose_in_row(uint4 words) {
  const auto trade = [](uint32_t& low, uint32_t& high, int bit) {
    const bool upper = (lane_index() & bit) != 0;
    const uint32_t received = __shfl_xor_sync(~0u, upper ? low : high, bit);
    low = upper ? received : low;
    high = upper ? high : received;
  };
  trade(words.x, words.y, 1);
  trade(words.z, words.w, 1);
  trade(words.x, words.z, 2);
  trade(words.y, words.w, 2);
  return words;
}

/// `row(half)` points to each of this thread's rows in global memory.
template <int D, class Row>
__device__ Operand<D> load_rows(Row row) {
  Operand<D> operand;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const uint4* chunks = reinterpret_cast<const uint4*>(row(half)) + lane_index() % 4;
#pragma unroll
    for (int i = 0; i < D / 16; i += 2) {
      const uint4 pairs = transpose_in_row(__ldg(chunks + 2 * i));
      operand.squares[i][half] = pairs.x;
      operand.squares[i][half + 2] = pairs.y;
      operand.squares[i + 1][half] = pairs.z;
      operand.squares[i + 1][half + 2] = pairs.w;
    }
  }
  return operand;
}

/// This lane's eight neighbouring values, of the 32 columns of a row that squares i and i + 1 hold.
template <int D>
__device__ uint4 run_of_lane(const Operand<D>& operand, int half, int i) {
  return transpose_in_row({operand.squares[i][half], operand.squares[i][half + 2], operand.squares[i + 1][half],
                           operand.squares[i + 1][half + 2]});
}

/// The inverse of load_rows. It skips null rows.
template <int D, class Row>
__device__ void store_rows(const Operand<D>& operand, Row row) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    auto* chunks = reinterpret_cast<uint4*>(row(half));
#pragma unroll
    for (int i = 0; i < D / 16; i += 2) {
      const uint4 chunk = run_of_lane(operand, half, i);
      if (chunks != nullptr) chunks[2 * i + lane_index() % 4] = chunk;
    }
  }
}

template <class Kernel, class Mma, class Arguments>
__global__ void __launch_bounds__(Kernel::Pipeline::kThreads, 1)
    attention_kernel(const __grid_constant__ Arguments arguments) {
  if constexpr (Mma::kAvailable) Kernel::run(arguments, shared_memory<typename Kernel::Shared>());
}

template <template <class, int> class Kernel, class Mma, int D, class Arguments>
void launch_instance(dim3 grid, const Arguments& arguments, Stream stream) {
  constexpr int kBytes = sizeof(typename Kernel<Mma, D>::Shared);
  static_assert(kOnHopper<Mma> || kBytes <= kPortableSharedBytes);
  launch(attention_kernel<Kernel<Mma, D>, Mma, Arguments>, grid, Kernel<Mma, D>::Pipeline::kThreads, kBytes, stream,
         arguments);
}

/// Launches the instance for the GPU and for the head size, one of `Sizes`.
template <template <class, int> class Kernel, int... Sizes, class Shape, class Arguments>
void launch_tiles(const Shape& shape, dim3 grid, const Arguments& arguments, Stream stream) {
  using Instance = void (*)(dim3, const Arguments&, Stream);
  constexpr int kSizes[] = {Sizes...};
  constexpr Instance kPortable[] = {launch_instance<Kernel, WarpMma, Sizes, Arguments>...};
  constexpr Instance kHopper[] = {launch_instance<Kernel, WarpgroupMma, Sizes, Arguments>...};
  for (size_t i = 0; i < sizeof...(Sizes); ++i) {
    if (kSizes[i] != shape.head_size) continue;
    return (shape.options.hopper ? kHopper : kPortable)[i](grid, arguments, stream);
  }
  throw std::logic_error("No attention kernel has this head size");
}

}  // namespace blockdraft::kernels::attention
