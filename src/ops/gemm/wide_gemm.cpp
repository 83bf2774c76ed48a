#include "ops/gemm/wide_gemm.h"

#include <algorithm>

#include "base/arithmetic.h"
#include "kernels/gemm/wide_gemm.h"

namespace blockdraft::ops {
namespace {

constexpr int64_t kLeastRows = 1024;
constexpr double kMostIdleShare = 0.05;
/// Fusing saves about the time that so many bytes of the GEMM's depth take.
constexpr double kDepthSaved = 200;

}  // namespace

// The kernels have one size of tile, where cuBLASLt has many. So they lose if padding and a last wave of few tiles
// waste more than fusing saves.
bool wants_wide_gemm(Fuse fuse, int64_t rows, int64_t columns, int64_t row_bytes, int multiprocessors) {
  if (fuse != Fuse::kIfFaster) return fuse == Fuse::kIfPossible;
  const int64_t tiles = round_up(ceil_div(rows, kernels::kWideTileRows), kernels::kWideClusterBlocks) *
                        ceil_div(columns, kernels::kWideTileColumns);
  const int64_t room = round_up(tiles, multiprocessors) * kernels::kWideTileRows * kernels::kWideTileColumns;
  const double idle_share = 1 - static_cast<double>(rows * columns) / static_cast<double>(room);
  return rows >= kLeastRows && idle_share <= std::min(kMostIdleShare, kDepthSaved / static_cast<double>(row_bytes));
}

}  // namespace blockdraft::ops
