#include "ops/gemm/gated_linear.h"

#include "kernels/gemm/gated_gemm.h"
#include "ops/vectors.h"

namespace blockdraft::ops {
namespace {

bool kernel_takes(const Tensor& x, const Linear& layer) {
  const auto takes = [](const Tensor& matrix) {
    return matrix.defined() && matrix.scalar_type() == at::kBFloat16 && matrix.numel() > 0 && in_dense_vectors(matrix);
  };
  return takes(x) && takes(layer.weight) && !layer.bias.defined() && x.size(1) == layer.format.columns &&
         layer.format.rows % 16 == 0;
}

}  // namespace

Activation gated_linear(const Backend& backend, const Activation& x, const Linear& gate_up, Scaling scaling, Glu kind,
                        Fuse fuse) {
  const int64_t rows = x.rows();
  const int64_t depth = gate_up.format.columns;
  const int64_t width = gate_up.format.rows / 2;
  const int multiprocessors = backend.info().multiprocessors;
  // A row's FP8 scale depends on all its tiles. The pass that it would need costs what fusing saves.
  const bool possible = backend.may_use_hopper() && scaling == Scaling::kNone && kernel_takes(x.values, gate_up);
  const bool wanted = possible && wants_wide_gemm(fuse, rows, 2 * width, 2 * depth, multiprocessors);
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
