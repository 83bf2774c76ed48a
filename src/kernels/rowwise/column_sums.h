// The last step of a reduction across blocks, which keeps it free of atomics.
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
