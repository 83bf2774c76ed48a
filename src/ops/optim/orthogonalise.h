// Newton-Schulz iterations, which keep a matrix's singular vectors and bring its singular values near 1.
#pragma once

#include <array>
#include <span>

#include "ops/backend.h"

namespace blockdraft::ops {

/// One iteration maps each singular value s to linear s + cubic s^3 + quintic s^5.
struct Quintic {
  double linear;
  double cubic;
  double quintic;
};

/// The singular values start with fourth powers that sum to 1. Those of at least 0.0025 end in [0.65, 1.18], and
/// smaller ones grow about 280 times.
///
/// Each quintic is the minimax fit to a constant over the range [low, high] that the last one left, found by Remez's
/// algorithm and scaled to peak at 1. The fit reaches 2% beyond `high`, since rounding would otherwise carry a value to
/// where the next quintic explodes. It starts no lower than a fiftieth of its end, so that no large value is sent
/// near 0. The last is scaled to give the root mean square of the usual five iterations (3.4445, -4.775, 2.0315).
constexpr std::array<Quintic, 4> kNewtonSchulz{
    {{4.0953, -11.2886, 7.9725}, {4.0953, -11.2886, 7.9725}, {4.0120, -10.6505, 7.4362}, {4.1453, -8.7486, 5.6410}}};

/// What the iterations compute in. fp16 is as quick as bf16, whose rounding would make them diverge.
inline at::ScalarType orthogonalise_dtype(const Backend& backend) {
  return backend.dtype() == at::kFloat ? at::kFloat : at::kHalf;
}

/// The most matrices that one call takes.
constexpr int64_t kMaxOrthogonalised = 16;

/// These two are for one matrix. The FLOPs are those in fp16.
int64_t orthogonalise_scratch_elements(int64_t rows, int64_t columns);
double orthogonalise_flops(int64_t rows, int64_t columns);

/// Overwrites contiguous fp32 matrices of one shape with `factor` times their orthogonalised forms. Zeros stay zeros.
/// `scratch` is a vector of `orthogonalise_dtype`.
void orthogonalise(const Backend& backend, std::span<const Tensor> matrices, double factor, const Tensor& scratch);

}  // namespace blockdraft::ops
