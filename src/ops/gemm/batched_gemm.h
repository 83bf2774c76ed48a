// Several GEMMs of one shape in one launch, in fp16 or fp32.
#pragma once

#include "ops/backend.h"

namespace blockdraft::ops {

/// out[i] = alpha left[i] right[i]^T + beta addend[i], summed in fp32. All have one dtype, and any strides between
/// matrices and between rows. The operands may be transposed views.
struct BatchedGemm {
  Tensor left;    // [batch, rows, depth]
  Tensor right;   // [batch, columns, depth]
  Tensor out;     // [batch, rows, columns]
  Tensor addend;  // laid out as `out`; optional if beta is 0
  double alpha = 1;
  double beta = 0;
};

/// It is never tuned, so it may first run while other workers are using the GPU.
void batched_gemm(const Backend& backend, const BatchedGemm& problem);

}  // namespace blockdraft::ops
