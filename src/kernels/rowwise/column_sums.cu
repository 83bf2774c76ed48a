// Sums the rows of an fp32 matrix in a fixed order.
#include "base/arithmetic.h"
#include "kernels/common/reduce.cuh"
#include "kernels/rowwise/column_sums.h"

namespace blockdraft::kernels {
namespace {

constexpr int kColumns = 8;  // one sector of memory
constexpr int kRows = 64;

__global__ void column_sums_kernel(ColumnSums a) {
  __shared__ float sums[kRows][kColumns];
  const int lane = threadIdx.x % kColumns;
  const int first_row = threadIdx.x / kColumns;
  const int64_t column = blockIdx.x * kColumns + lane;
  float sum = 0;
  if (column < a.width) {
#pragma unroll 8
    for (int64_t row = first_row; row < a.rows; row += kRows) sum += a.partials[row * a.width + column];
  }
  sums[first_row][lane] = sum;
  __syncthreads();
  if (first_row != 0 || column >= a.width) return;
  for (int row = 1; row < kRows; ++row) sum += sums[row][lane];
  a.sums[column] = a.accumulate ? a.sums[column] + sum : sum;
}

}  // namespace

void run(const ColumnSums& arguments, Stream stream) {
  launch(column_sums_kernel, ceil_div(arguments.width, kColumns), kRows * kColumns, 0, stream, arguments);
}

}  // namespace blockdraft::kernels
