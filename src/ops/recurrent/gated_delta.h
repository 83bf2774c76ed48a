// Gated DeltaNet, between its input and output projections:
//   q, k, v = silu(causal convolution of qkv), q and k scaled to unit length, and q also by key_size^-1/2
//   S = exp(g) S;  S += k (beta (v - S^T k))^T;  o = S^T q
//   out = gain * rmsnorm(o) * silu(z)
// where beta = sigmoid(b) and g = -decay_rate * softplus(a + dt_bias).
// Each value head has one fp32 state S [key_size, value_size].
#pragma once

#include "ops/backend.h"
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
};

/// Where rows leave their last state, for generation to continue from.
struct FinalStates {
  Tensor states;     // [any, value_heads, key_size, value_size] fp32, contiguous
  Tensor sequences;  // [row capacity] int32: row i writes states[sequences[i]], unless the row is empty or its index is
                     // negative
};

/// -> [tokens, value_width]. Each row starts from a zero state and zeros before the convolution.
Tensor gated_delta(const Backend& backend, const DeltaInputs& inputs, const DeltaWeights& weights,
                   const Packing& packing, const FinalStates& final_states = {});

/// The last `count` tokens of each row of qkv, oldest first, with zeros before a row's start:
/// [row capacity, count, channels]. With the state, conv_taps - 1 of them are all that a row carries forward.
Tensor last_tokens(const Tensor& qkv, const Packing& packing, int64_t count);

}  // namespace blockdraft::ops
