// Gated DeltaNet, between its input and output projections:
//   q, k, v = silu(causal convolution of qkv), q and k scaled to unit length, and q also by key_size^-1/2
//   S = exp(g) S;  S += k (beta (v - S^T k))^T;  o = S^T q
//   out = gain * rmsnorm(o) * silu(z)
// where beta = sigmoid(b) and g = -decay_rate * softplus(a + dt_bias).
// Each value head has one fp32 state S [key_size, value_size].
#pragma once

#include "ops/gemm/linear.h"
#include "ops/packing.h"

namespace blockdraft::ops {

/// Value head h uses query and key head h / (value_heads / key_heads).
struct DeltaShape {
  int64_t key_heads = 0;
  int64_t value_heads = 0;
  int64_t key_size = 0;
  int64_t value_size = 0;
  int64_t conv_taps = 0;

  int64_t key_width() const { return key_heads * key_size; }
  int64_t value_width() const { return value_heads * value_size; }
  int64_t channels() const { return 2 * key_width() + value_width(); }
};

struct DeltaWeights {
  DeltaShape shape;
  Tensor conv;        // [conv_taps, channels] fp32; the last tap meets the current token
  Tensor decay_rate;  // [value_heads] fp32: exp(A_log)
  Tensor dt_bias;     // [value_heads] fp32
  Tensor gain;        // [value_size] fp32
  double eps = 1e-6;  // of the output norm
};

/// In the backend's dtype, each with its own token stride.
struct DeltaInputs {
  Tensor qkv;  // [tokens, channels], before the convolution: every q head, every k head, every v head
  Tensor z;    // [tokens, value_width]
  Tensor a;    // [tokens, value_heads]
  Tensor b;    // [tokens, value_heads]

  DeltaInputs narrow(int64_t first, int64_t count) const {
    return {qkv.narrow(0, first, count), z.narrow(0, first, count), a.narrow(0, first, count),
            b.narrow(0, first, count)};
  }
};

/// Where rows leave their last state, for generation to continue from.
struct CarriedStates {
  Tensor states;     // [any, value_heads, key_size, value_size] fp32, contiguous
  Tensor sequences;  // [row capacity] int32: row i writes states[sequences[i]], unless the row is empty or its index is
                     // negative
  // Each row also starts from that state. Rows must then begin at multiples of kernels::kDeltaChunk, with their
  // positions counted from 1, since a position of 0 clears the state. `resume_gated_delta` lays them out so.
  bool resumes = false;
};

/// -> [tokens, value_width]. Each row starts from a zero state and zeros before the convolution.
Tensor gated_delta(const Backend& backend, const DeltaInputs& inputs, const DeltaWeights& weights,
                   const Packing& packing, const CarriedStates& carried = {});

/// The same, for a layer whose input has this `scaling`. The last kernel writes only the form that the layer will read.
/// Given `picked` [n] int64, the result and `inputs.z` have n rows. Row i is for token picked[i], or zeros for -1.
Activation gated_delta(const Backend& backend, const DeltaInputs& inputs, const DeltaWeights& weights,
                       const Packing& packing, const CarriedStates& carried, Scaling scaling,
                       const Tensor& picked = {});

}  // namespace blockdraft::ops
