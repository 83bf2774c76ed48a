// How attention's forward kernels write their results, in bf16 or in FP8.
#pragma once

#include "kernels/attention/query_tile.cuh"
#include "kernels/gemm/quantise.cuh"

namespace blockdraft::kernels::attention {

/// Quantises one of this thread's rows, from column `first` of its token on. Whole warps call this.
template <int N>
__device__ void store_blocks(const Operand<N>& results, int half, const Query& query, const QuantisedRows& out,
                             int width, int first) {
  static_assert(N % kScaleBlock == 0);
  constexpr int kRunsApart = 4 * kVectorSize;  // four lanes share a row
  constexpr int kRuns = kScaleBlock / kRunsApart;
#pragma unroll
  for (int block = 0; block < N; block += kScaleBlock) {
    Packed runs[kRuns];
    Peaks peaks;
#pragma unroll
    for (int i = 0; i < kRuns; ++i) {
      runs[i] = run_of_lane(results, half, block / 16 + 2 * i);
      peaks.meet(runs[i]);
    }
    const float scale = scale_for(row_max(peaks.largest()));
    if (!query.real) continue;
    if (lane_index() % 4 == 0) block_scale(out, query.token, first + block) = scale;
    Fp8* codes = out.values + int64_t{query.token} * width + first + block + lane_index() % 4 * kVectorSize;
#pragma unroll
    for (int i = 0; i < kRuns; ++i) store_fp8(codes + i * kRunsApart, to_floats(runs[i]), 1 / scale);
  }
}

/// Writes N columns of heads of size D, from column `first` on. `row(half)` is each of this thread's two queries.
template <class Mask, int D, int N, class Row>
__device__ void store_results(const typename Mask::Arguments& args, const Operand<N>& results, Row row, int first = 0) {
  if constexpr (Mask::kQuantises) {
#pragma unroll
    for (int half = 0; half < 2; ++half)
      store_blocks(results, half, row(half), args.quantised, args.heads * D, row(half).head * D + first);
  } else {
    store_rows(results,
               [&](int half) { return row(half).real ? args.out + row(half).index(args.heads) * D + first : nullptr; });
  }
}

}  // namespace blockdraft::kernels::attention
