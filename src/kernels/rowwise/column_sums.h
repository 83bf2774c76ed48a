// Sums the partial results that thread blocks wrote, one row each. Unlike atomics, this keeps the order of sums fixed.
#pragma once

#include "kernels/common/types.h"

namespace blockdraft::kernels {

struct ColumnSums {
  const float* partials;  // [rows, width]
  float* sums;            // [width]
  int64_t rows;
  int64_t width;
  bool accumulate;
};
void run(const ColumnSums& arguments, Stream stream);

}  // namespace blockdraft::kernels
