// The gated activations of MLPs and experts.
#pragma once

#include <cstdint>

namespace blockdraft::kernels {

enum class Glu : uint8_t {
  kSwiGlu,         // silu(gate) * up
  kGeGlu,          // gelu(gate) * up, with the GELU approximated by tanh
  kClampedSwiGlu,  // g sigmoid(kGluSlope g) (u + 1), with g at most kGluLimit and u within it of 0
};

constexpr float kGluLimit = 7;
constexpr float kGluSlope = 1.702F;

}  // namespace blockdraft::kernels
