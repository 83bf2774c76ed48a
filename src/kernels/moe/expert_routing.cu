// The first and last kernels of a mixture of experts: choosing each token's experts, and summing their outputs.
#include "kernels/common/activation.cuh"
#include "kernels/common/reduce.cuh"
#include "kernels/common/vector.cuh"
#include "kernels/moe/experts.h"

namespace blockdraft::kernels {
namespace {

constexpr int kThreads = 128;
constexpr uint32_t kLow16 = 0xffff;

/// Larger for a larger logit, and among equals for an earlier expert, which the low half gives back.
__device__ uint32_t rank_of(Bf16 logit, int expert) {
  const uint32_t bits = __float_as_uint(__bfloat162float(logit) + 0.F);  // -0 becomes 0
  const uint32_t ordered = bits >> 31 ? ~bits : bits | 1U << 31;
  return (ordered | kLow16) - expert;
}

/// A warp takes a token, and lane i ends up with its i-th choice.
__global__ void __launch_bounds__(kThreads) route_tokens(RouteTokens args) {
  const TokenExpertPairs& pairs = args.pairs;
  const int lane = threadIdx.x % 32;
  const int64_t token = (blockIdx.x * kThreads + threadIdx.x) / 32;
  if (token >= pairs.tokens) return;
  const Bf16* logits = args.logits + token * pairs.experts;

  int choice = 0;
  uint32_t taken = 0;
  for (int i = 0; i < pairs.chosen; ++i) {
    uint32_t best = 0;
    for (int expert = lane; expert < pairs.experts; expert += 32) {
      const uint32_t rank = rank_of(logits[expert], expert);
      if (i == 0 || rank < taken) best = max(best, rank);
    }
    taken = __reduce_max_sync(~0U, best);
    if (lane == i) choice = ~taken & kLow16;
  }

  const float peak = __bfloat162float(logits[__shfl_sync(~0U, choice, 0)]);
  const auto odds = [&](int expert) { return fast_exp(__bfloat162float(logits[expert]) - peak); };
  float total = args.renormalise && lane < pairs.chosen ? odds(choice) : 0;
  for (int expert = lane; !args.renormalise && expert < pairs.experts; expert += 32) total += odds(expert);
  total = reduce_lanes(total, Sum{});

  if (lane >= pairs.chosen) return;
  const int pair = token * pairs.chosen + lane;
  pairs.weights[pair] = odds(choice) / total * (args.scales ? args.scales[choice] : 1);
  pairs.of_expert[static_cast<int64_t>(choice) * pairs.tokens + atomicAdd(&pairs.counts[choice], 1)] = pair;
}

__global__ void __launch_bounds__(kThreads) sum_pairs(SumPairs args) {
  const int64_t token = blockIdx.x;
  for (int column = threadIdx.x * kVectorSize; column < args.width; column += kThreads * kVectorSize) {
    Floats sum{};
    const auto add = [&](float weight, const Bf16* row) {
      const Floats values = load(row + column);
      sum = each([&](int j) { return sum[j] + weight * values[j]; });
    };
    if (args.shared) add(fast_sigmoid(__bfloat162float(args.shared_gate[token])), args.shared + token * args.width);
#pragma unroll 4
    for (int64_t pair = token * args.pairs.chosen; pair < (token + 1) * args.pairs.chosen; ++pair) {
      add(args.pairs.weights[pair], args.results + pair * args.width);
    }
    store(args.out + token * args.width + column, sum);
  }
}

}  // namespace

void run(const RouteTokens& arguments, Stream stream) {
  launch(route_tokens, (arguments.pairs.tokens * 32 + kThreads - 1) / kThreads, kThreads, 0, stream, arguments);
}

void run(const SumPairs& arguments, Stream stream) {
  launch(sum_pairs, arguments.pairs.tokens, kThreads, 0, stream, arguments);
}

}  // namespace blockdraft::kernels
