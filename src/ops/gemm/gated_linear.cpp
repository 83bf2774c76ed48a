#include "ops/gemm/gated_linear.h"

#include "base/arithmetic.h"
#include "kernels/gemm/gated_gemm.h"
#include "ops/vectors.h"

namespace blockdraft::ops {
namespace {

constexpr int64_t kLeastRows = 1024;
constexpr double kMostIdleShare = 0.05;
constexpr double kDepthSaved = 100;  // fusing saves about as much time as this much of the GEMM's depth takes

bool kernel_takes(const Tensor& x, const Linear& layer) {
  const auto takes = [](const Tensor& matrix) {
    return matrix.defined() && matrix.scalar_type() == at::kBFloat16 && matrix.numel() > 0 && in_dense_vectors(matrix);
  };
  return takes(x) && takes(layer.weight) && !layer.bias.defined() && x.size(1) == layer.format.columns &&
         layer.format.rows % 16 == 0;
}

}  // namespace

// The kernel has one size of tile, where cuBLASLt has many. So it loses if padding and a last wave of few tiles waste
// more than fusing saves.
bool gated_kernel_pays(int64_t rows, int64_t depth, int64_t width, int multiprocessors) {
  constexpr int64_t kSide = kernels::kGatedTileSide;
  const int64_t tiles = round_up(ceil_div(rows, kSide), kernels::kGatedClusterBlocks) * ceil_div(width, kSide);
  const int64_t room = round_up(tiles, multiprocessors) * kSide * kSide;
  const double idle_share = 1 - static_cast<double>(rows * width) / static_cast<double>(room);
  return rows >= kLeastRows && idle_share <= std::min(kMostIdleShare, kDepthSaved / static_cast<double>(depth));
}

Activation gated_linear(const Backend& backend, const Activation& x, const Linear& gate_up, Scaling scaling, Glu kind,
                        Fuse fuse) {
  const int64_t rows = x.rows();
  const int64_t depth = gate_up.format.columns;
  const int64_t width = gate_up.format.rows / 2;
  const int multiprocessors = backend.info().multiprocessors;
  // A row's FP8 scale depends on all its tiles. The pass that it would need costs what fusing saves.
  const bool possible = backend.may_use_hopper() && scaling == Scaling::kNone && kernel_takes(x.values, gate_up);
  const bool wanted = possible && (fuse == Fuse::kIfPossible || gated_kernel_pays(rows, depth, width, multiprocessors));
  if (!wanted || !backend.fuses("gated_linear")) return swiglu(backend, linear(backend, x, gate_up), scaling, kind);
  const Tensor out = x.values.new_empty({rows, width});
  launch(backend, kernels::GatedGemm{.x = dense(x.values),
                                     .weight = dense(gate_up.weight),
                                     .out = dense(out),
                                     .rows = static_cast<int>(rows),
                                     .width = static_cast<int>(width),
                                     .depth = static_cast<int>(depth),
                                     .kind = kind,
                                     .multiprocessors = multiprocessors});
  return out;
}

}  // namespace blockdraft::ops
