// A tile's weights are 128 gate rows and the matching up rows, so each thread holds both sums of its outputs.
#include "kernels/common/activation.cuh"
#include "kernels/gemm/gated_gemm.h"
#include "kernels/gemm/wide_gemm.cuh"

namespace blockdraft::kernels {
namespace {

using namespace wide;

/// The sums are rounded to bf16 before the activation, as a GEMM that wrote them would round them.
template <Glu kKind>
__device__ Operand<kHalf> activated(const Sums& sums) {
  Accumulator<kHalf> results;
#pragma unroll
  for (int i = 0; i < kHalf / 8; ++i) {
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const float2 pair = __bfloat1622float2(__floats2bfloat162_rn(sums.values[i][j], sums.values[kHalf / 8 + i][j]));
      results.values[i][j] = fast_glu(kKind, pair.x, pair.y);
    }
  }
  return Operand<kHalf>(results);
}

template <Glu kKind>
__device__ void multiply_tiles(const GatedGemm& args, const Problem& problem, Shared& shared) {
  const auto write = [&](Corner at, Packed vector) {
    if (at.row < args.rows && at.column < args.width)
      store(args.out + int64_t{at.row} * args.width + at.column, vector);
  };
  Multiplier<Bf16> multiplier(problem, shared);
  for_each_tile(problem, [&](Corner corner) {
    Sums sums;
    multiplier.finish(sums);
    const Operand<kHalf> results = activated<kKind>(sums);
#pragma unroll
    for (int part = 0; part < kHalf / kPartColumns; ++part) write_part(results, part, corner, shared, write);
  });
}

template <Glu kKind>
__global__ void __launch_bounds__(kThreads, 1)
    gated_gemm(const __grid_constant__ GatedGemm args, const __grid_constant__ Problem problem) {
  if constexpr (WideMma::kAvailable) {
    Shared& shared = shared_memory<Shared>();
    run_block(problem, shared, [&] { multiply_tiles<kKind>(args, problem, shared); });
  }
}

}  // namespace

void run(const GatedGemm& arguments, Stream stream) {
  const int row_bytes = arguments.depth * sizeof(Bf16);
  const Problem problem{.x = map_boxes(arguments.x, arguments.rows, row_bytes, kWideTileRows),
                        .weight = map_boxes(arguments.weight, 2 * arguments.width, row_bytes, kHalf),
                        .rows = arguments.rows,
                        .row_bytes = row_bytes,
                        .tiles_across = static_cast<int>(ceil_div(arguments.width, kHalf)),
                        .tiles_apart = kHalf,
                        .halves_apart = arguments.width};
  auto* kernel = gated_gemm<Glu::kSwiGlu>;
  if (arguments.kind == Glu::kGeGlu) kernel = gated_gemm<Glu::kGeGlu>;
  if (arguments.kind == Glu::kClampedSwiGlu) kernel = gated_gemm<Glu::kClampedSwiGlu>;
  launch_blocks<Shared>(kernel, arguments, problem, stream);
}

}  // namespace blockdraft::kernels
