// The arguments of the SwiGLU kernels. Widths are multiples of 8.
#pragma once

#include "kernels/gemm/quantise.h"
#include "kernels/rowwise/glu.h"

namespace blockdraft::kernels {

struct SwiGlu {
  const Bf16* gate_up;  // [rows, 2 * width]
  Bf16* out;            // [rows, width]; null if the result is quantised
  QuantisedRows quantised;
  int64_t rows;
  int64_t width;
  Glu kind;
};
void run(const SwiGlu& arguments, Stream stream);

struct SwiGluBackward {
  const Bf16* grad_out;     // [rows, width]
  Bf16* gate_up;            // [rows, 2 * width], overwritten with its gradient unless that is quantised
  QuantisedRows quantised;  // optional, with a scale for each row
  int64_t rows;
  int64_t width;
};
void run(const SwiGluBackward& arguments, Stream stream);

}  // namespace blockdraft::kernels
