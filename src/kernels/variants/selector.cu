// DFlash 2's selector in training, where a thread block takes one row, and in drafting, where it takes a block's rows
// from left to right. Warps share out the candidates to score them. Then lane i of every warp holds candidate i.
#include <climits>
#include <cmath>

#include "kernels/common/reduce.cuh"
#include "kernels/common/vector.cuh"
#include "kernels/variants/selector.h"

namespace blockdraft::kernels {
namespace {

constexpr int kLossThreads = 128;
constexpr int kDraftThreads = 512;  // a warp for each of 16 candidates, since the rows wait for each other

struct Candidate {
  int token = -1;
  float logit = -INFINITY;
  float score = -INFINITY;
};

__device__ Floats product(const Floats& left, const Floats& right) {
  return each([&](int j) { return left[j] * right[j]; });
}

/// This lane's candidate. The whole thread block calls this.
__device__ Candidate score_candidates(const SelectorScores& a, int64_t row, int64_t previous) {
  __shared__ float bonuses[kMaxFusedCandidates];
  const int count = a.candidates.count;
  const int lane = threadIdx.x % 32;
  Candidate own;
  if (lane < count) own = {a.candidates.tokens[row * count + lane], a.candidates.logits[row * count + lane]};
  for (int i = threadIdx.x / 32; i < count; i += blockDim.x / 32) {
    const int64_t token = __shfl_sync(~0U, own.token, i);
    float sum = 0;
    for (int column = lane * kVectorSize; column < a.rank; column += 32 * kVectorSize) {
      const Floats context =
          product(load(a.predecessors + previous * a.rank + column), load(a.projected + row * a.rank + column));
      sum += dot(context, load(a.successors + token * a.rank + column));
    }
    sum = reduce_lanes(sum, Sum{});
    if (lane == 0) bonuses[i] = sum;
  }
  __syncthreads();
  if (lane < count) own.score = own.logit + bonuses[lane];
  __syncthreads();
  return own;
}

__device__ float log_sum_exp_of_lanes(float value) {
  const float largest = reduce_lanes(value, Max{});
  return largest + logf(reduce_lanes(expf(value - largest), Sum{}));
}

/// The gradient of each candidate's score.
struct ScoreGradients {
  int tokens[kMaxFusedCandidates];
  float values[kMaxFusedCandidates];

  /// One vector of the sum of the first `count` candidates' rows of `table`, each times its gradient.
  __device__ Floats mix(const Bf16* table, int64_t width, int column, int count) const {
    Floats sum{};
#pragma unroll 8
    for (int i = 0; i < count; ++i) {
      const Floats row = load(table + tokens[i] * width + column);
      sum = each([&](int j) { return sum[j] + values[i] * row[j]; });
    }
    return sum;
  }
};

__global__ void __launch_bounds__(kLossThreads) selector_loss_kernel(SelectorLoss a) {
  __shared__ ScoreGradients gradients;
  const SelectorScores& s = a.scores;
  const int64_t row = blockIdx.x;
  const int label = a.labels[row];
  const int64_t previous = a.previous[row];
  const float weight = a.weights[row];

  float grad = 0;
  float loss = 0;
  Candidate own;
  if (label >= 0) {
    own = score_candidates(s, row, previous);
    const float log_prob = own.score - log_sum_exp_of_lanes(own.score);
    grad = expf(log_prob) - (own.token == label ? 1 : 0);
    loss = reduce_lanes(own.token == label ? -log_prob : 0, Sum{});
  }
  if (static_cast<int>(threadIdx.x) < s.candidates.count) {
    gradients.tokens[threadIdx.x] = own.token;
    gradients.values[threadIdx.x] = grad;
    a.weighted_grad_scores[row * s.candidates.count + threadIdx.x] = grad * weight;
  }
  if (threadIdx.x == 0) a.loss[row] = loss;
  __syncthreads();

  const int count = label >= 0 ? s.candidates.count : 0;
  for (int column = threadIdx.x * kVectorSize; column < s.rank; column += kLossThreads * kVectorSize) {
    const int64_t offset = row * s.rank + column;
    const Floats predecessor = load(s.predecessors + previous * s.rank + column);
    const Floats projected = load(s.projected + offset);
    const Floats grad_context = gradients.mix(s.successors, s.rank, column, count);
    const Floats grad_projected = product(grad_context, predecessor);
    store(a.context + offset, product(predecessor, projected));
    store(a.grad_predecessor + offset, product(grad_context, projected));
    store(a.grad_projected + offset, grad_projected);
    store(a.weighted_grad_projected + offset, each([&](int j) { return grad_projected[j] * weight; }));
  }
  for (int column = threadIdx.x * kVectorSize; column < a.width; column += kLossThreads * kVectorSize) {
    store(a.grad_hidden + row * a.width + column, gradients.mix(a.head, a.width, column, count));
  }
}

__global__ void __launch_bounds__(kDraftThreads) selector_draft_kernel(SelectorDraft a) {
  const int lane = threadIdx.x % 32;
  int previous = a.anchors[blockIdx.x];
  for (int slot = 0; slot < a.drafts; ++slot) {
    const int64_t row = int64_t{blockIdx.x} * a.drafts + slot;
    const Candidate own = score_candidates(a.scores, row, previous);
    const bool real = lane < a.scores.candidates.count;
    const float best = reduce_lanes(own.score, Max{});
    const int winner = reduce_lanes(real && own.score == best ? lane : INT_MAX, Min{});
    previous = __shfl_sync(~0U, own.token, winner < INT_MAX ? winner : 0);  // no lane wins if the scores are NaN
    if (threadIdx.x >= 32) continue;
    const float shift = log_sum_exp_of_lanes(own.logit) - log_sum_exp_of_lanes(own.score);
    if (real) a.logits[row * a.vocabulary + own.token] = __float2bfloat16(own.score + shift);
  }
}

}  // namespace

void run(const SelectorLoss& arguments, Stream stream) {
  launch(selector_loss_kernel, arguments.rows, kLossThreads, 0, stream, arguments);
}

void run(const SelectorDraft& arguments, Stream stream) {
  launch(selector_draft_kernel, arguments.blocks, kDraftThreads, 0, stream, arguments);
}

}  // namespace blockdraft::kernels
