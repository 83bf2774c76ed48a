// A tile's logits wait in registers, in bf16, and are summarised and written a part at a time while the tensor cores
// multiply the next tile. Otherwise those would stand idle during the exponentials.
#include "kernels/gemm/wide_gemm.cuh"
#include "kernels/loss/head_gemm.h"

namespace blockdraft::kernels {
namespace summarising {

using namespace wide;

constexpr int kParts = kWideTileColumns / kPartColumns;

struct SharedWithScales : Shared {
  alignas(16) float weight_scales[kMultiplyingWarps][kWideTileColumns];
};

/// The scales of a thread's sums in FP8. They are asked for as a tile starts, and arrive while it is multiplied.
class Scales {
 public:
  __device__ Scales(const HeadGemm& args, Corner corner, SharedWithScales& shared)
      : of_columns_(shared.weight_scales[threadIdx.x / 32]) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int column = half * kHalf + lane_index() * 4;
      copy_async(of_columns_ + column, args.weight_scales + corner.column + column,
                 corner.column + column < args.logits.vocabulary);
      const int row = corner.row + row_of_thread(half);
      of_rows_[half] = row < args.logits.rows ? args.hidden_scales[row] : 0;
    }
    commit_copies();
  }

  __device__ void apply(Sums& sums) const {
    wait_for_copies();
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kWideTileColumns / 8; ++i) {
      const float2 pair = *reinterpret_cast<const float2*>(of_columns_ + Sums::column(i, 0));
#pragma unroll
      for (int j = 0; j < 4; ++j)
        sums.values[i][j] = sums.values[i][j] * (j % 2 == 0 ? pair.x : pair.y) * of_rows_[j / 2];
    }
    __syncwarp();
  }

 private:
  float* of_columns_;
  float of_rows_[2];
};

struct NoScales {
  __device__ NoScales(const HeadGemm&, Corner, SharedWithScales&) {}
  __device__ void apply(Sums&) const {}
};

/// A warp's logits of the last tile. Before the first tile it holds rows past the end, which are not written.
class Epilogue {
 public:
  __device__ Epilogue(const HeadGemm& args, const Problem& problem, Shared& shared)
      : args_(args), problem_(problem), shared_(shared), corner_{problem.rows, 0} {}

  __device__ void take(const Sums& sums, Corner corner) {
    corner_ = corner;
    logits_ = Operand<kWideTileColumns>(sums);
    const int columns = args_.logits.vocabulary - corner.column;
    if (columns >= kWideTileColumns) return;
#pragma unroll
    for (int i = 0; i < kWideTileColumns / 8; ++i) {
      if (i * 8 >= columns) pair(0, i) = pair(1, i) = pack_bf16(-INFINITY, -INFINITY);
    }
  }

  /// The parts must come in order.
  __device__ void write(int part) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (part == 0) summaries_[half] = {.peak = peak_of(half), .sum = 0};
      add_exponentials(half, part);
      if (part == kParts - 1) write_summary(half);
    }
    const Logits& out = args_.logits;
    write_part(logits_, part, corner_, shared_, [&](Corner at, Packed vector) {
      if (at.row >= out.rows || at.column >= out.vocabulary) return;
      // A streaming store, so that the hidden states stay in the L2 cache.
      __stcs(reinterpret_cast<Packed*>(out.values + at.row * out.row_stride + at.column), vector);
    });
  }

 private:
  /// This thread's two logits among columns 8i to 8i + 7 of its upper (0) or its lower row (1).
  __device__ uint32_t& pair(int half, int i) { return logits_.squares[i / 2][i % 2 * 2 + half]; }

  __device__ float peak_of(int half) {
    auto peaks = reinterpret_cast<__nv_bfloat162&>(pair(half, 0));
#pragma unroll
    for (int i = 1; i < kWideTileColumns / 8; ++i)
      peaks = __hmax2(peaks, reinterpret_cast<__nv_bfloat162&>(pair(half, i)));
    return row_max(fmaxf(__low2float(peaks), __high2float(peaks)));
  }

  __device__ void add_exponentials(int half, int part) {
    const float offset = -summaries_[half].peak * kLog2E;
    const auto exponential = [&](uint32_t bits) { return fast_exp2(fmaf(__uint_as_float(bits), kLog2E, offset)); };
#pragma unroll
    for (int i = 0; i < kPartColumns / 8; ++i) {
      const uint32_t both = pair(half, part * kPartColumns / 8 + i);
      summaries_[half].sum += exponential(both << 16) + exponential(both & 0xffff0000U);
    }
  }

  __device__ void write_summary(int half) const {
    const float sum = row_sum(summaries_[half].sum);
    const int row = corner_.row + row_of_thread(half);
    if (lane_index() % 4 != 0 || row >= problem_.rows) return;
    args_.summaries[int64_t{row} * problem_.tiles_across + corner_.column / kWideTileColumns] = {summaries_[half].peak,
                                                                                                 sum};
  }

  const HeadGemm& args_;
  const Problem& problem_;
  Shared& shared_;
  Corner corner_;
  Operand<kWideTileColumns> logits_{};
  TileSummary summaries_[2] = {};  // their sums are this thread's share
};

template <class Element>
__device__ void multiply_tiles(const HeadGemm& args, const Problem& problem, SharedWithScales& shared) {
  Multiplier<Element> multiplier(problem, shared);
  Epilogue epilogue(args, problem, shared);
  for_each_tile(problem, [&](Corner corner) {
    const std::conditional_t<std::is_same_v<Element, Fp8>, Scales, NoScales> scales(args, corner, shared);
    Sums sums;
    // The parts are spread evenly over the steps, and one step is always running.
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      multiplier.advance(sums, 1 + (part + 1) * (problem.steps() - 1) / (kParts + 1));
      epilogue.write(part);
    }
    multiplier.finish(sums);
    scales.apply(sums);
    epilogue.take(sums, corner);
  });
#pragma unroll
  for (int part = 0; part < kParts; ++part) epilogue.write(part);
}

template <class Element>
__global__ void __launch_bounds__(kThreads, 1)
    head_gemm(const __grid_constant__ HeadGemm args, const __grid_constant__ Problem problem) {
  if constexpr (WideMma::kAvailable) {
    SharedWithScales& shared = shared_memory<SharedWithScales>();
    run_block(problem, shared, [&] { multiply_tiles<Element>(args, problem, shared); });
  }
}

}  // namespace summarising

void run(const HeadGemm& arguments, Stream stream) {
  using namespace summarising;
  const Logits& logits = arguments.logits;
  const Problem problem{.x = map_boxes(arguments.hidden, logits.rows, arguments.row_bytes, kWideTileRows),
                        .weight = map_boxes(arguments.weight, logits.vocabulary, arguments.row_bytes, kHalf),
                        .rows = static_cast<int>(logits.rows),
                        .row_bytes = arguments.row_bytes,
                        .tiles_across = static_cast<int>(ceil_div(logits.vocabulary, kWideTileColumns)),
                        .tiles_apart = kWideTileColumns,
                        .halves_apart = kHalf};
  launch_blocks<SharedWithScales>(arguments.hidden_scales != nullptr ? head_gemm<Fp8> : head_gemm<Bf16>, arguments,
                                  problem, stream);
}

}  // namespace blockdraft::kernels
