#include "ops/gemm/gated_linear.h"

#include "base/arithmetic.h"
#include "kernels/gemm/gated_gemm.h"
#include "ops/launch.h"

namespace blockdraft::ops {
namespace {

constexpr int64_t kLeastRows = 1024;
constexpr double kLeastBusyShare = 0.95;

bool is_dense_and_aligned(const Tensor& tensor) {
  return !tensor.defined() || (tensor.is_contiguous() && reinterpret_cast<uintptr_t>(tensor.data_ptr()) % 16 == 0);
}

bool kernel_takes(const Operand& x, const Operand& weight) {
  const auto takes = [&](const Operand& operand) {
    const at::ScalarType dtype = operand.scaling == Scaling::kNone ? at::kBFloat16 : at::kFloat8_e4m3fn;
    return operand.scaling != Scaling::kBlocks && operand.values.scalar_type() == dtype && operand.values.numel() > 0 &&
           is_dense_and_aligned(operand.values) && is_dense_and_aligned(operand.scales);
  };
  return takes(x) && takes(weight) && x.scaling == weight.scaling && x.values.size(1) == weight.values.size(1) &&
         weight.values.size(0) % 16 == 0 && weight.values.size(1) % 16 == 0;
}

kernels::ScaledRows rows_of(const Operand& operand) {
  if (operand.scaling == Scaling::kNone) return {.values = dense(operand.values)};
  return {.codes = dense(operand.values), .scales = dense(operand.scales)};
}

}  // namespace

// The kernel has one size of tile, where cuBLASLt has many. It wins by a few percent, so it loses if padding and a
// last wave of few tiles waste more than that.
bool gated_kernel_pays(int64_t rows, int64_t width, int multiprocessors) {
  constexpr int64_t kSide = kernels::kGatedTileSide;
  const int64_t tiles = round_up(ceil_div(rows, kSide), kernels::kGatedClusterBlocks) * ceil_div(width, kSide);
  const int64_t room = round_up(tiles, multiprocessors) * kSide * kSide;
  return rows >= kLeastRows && static_cast<double>(rows * width) >= kLeastBusyShare * static_cast<double>(room);
}

Activation gated_linear(const Backend& backend, const Activation& x, const Linear& gate_up, Scaling scaling, Glu kind,
                        Fuse fuse) {
  const int64_t rows = x.rows();
  const int64_t width = gate_up.format.rows / 2;
  const int multiprocessors = backend.info().multiprocessors;
  const Operand left = scaled_as(backend, x, gate_up.input_scaling(rows));
  const Operand weight = gate_up.operand();
  const bool possible = backend.may_use_hopper() && !gate_up.bias.defined() && kernel_takes(left, weight);
  const bool wanted = possible && (fuse == Fuse::kIfPossible || gated_kernel_pays(rows, width, multiprocessors));
  if (!wanted || !backend.fuses("gated_linear")) {
    return swiglu(backend, linear(backend, {x.values, left}, gate_up), scaling, kind);
  }
  const Tensor out = left.values.new_empty({rows, width}, at::kBFloat16);
  launch(backend, kernels::GatedGemm{.x = rows_of(left),
                                     .weight = rows_of(weight),
                                     .out = dense(out),
                                     .rows = static_cast<int>(rows),
                                     .width = static_cast<int>(width),
                                     .depth = static_cast<int>(gate_up.format.columns),
                                     .kind = kind,
                                     .multiprocessors = multiprocessors});
  // A row's scale depends on all its tiles, so quantising takes a pass of its own.
  return scaling == Scaling::kNone ? out : Activation(Tensor(), quantise(backend, out, scaling));
}

}  // namespace blockdraft::ops
