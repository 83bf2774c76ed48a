// Greedy choice, sampling and top-k. A thread block takes one row of logits and passes over it a few times, so that
// only the few tokens asked for are ever sorted.
#include "kernels/common/reduce.cuh"
#include "kernels/decode/sampling.h"

namespace blockdraft::kernels {
namespace {

constexpr int kThreads = 1024;
constexpr int kTokenBits = 24;
constexpr int kDigitBits = 12;
constexpr int kBins = 1 << kDigitBits;
constexpr int kBinsPerThread = kBins / kThreads;
constexpr float kBoundError = 0.01F;   // covers the rounding of a bound on a score
constexpr int kSpareCandidates = 128;  // a search for the best few may stop when it has this many too many

/// A score and a token in one number that orders them: the higher score first, then the lower token.
using Rank = unsigned long long;

__device__ Rank rank_of(float score, int token) {
  const unsigned bits = __float_as_uint(score + 0.0F);  // -0 becomes 0
  const unsigned ordered = bits >> 31 != 0 ? ~bits : bits | 0x80000000U;
  return static_cast<Rank>(ordered) << kTokenBits | (kMaxVocabulary - 1 - token);
}

__device__ int token_of(Rank rank) { return kMaxVocabulary - 1 - static_cast<int>(rank % kMaxVocabulary); }

struct Row {
  const Bf16* logits;
  int size;

  __device__ float operator[](int token) const { return __bfloat162float(logits[token]); }

  /// Calls visit(logit, token) for this thread's share of the tokens, in ascending order.
  template <class Visit>
  __device__ void for_each(Visit visit) const {
    const int vectors = reinterpret_cast<uintptr_t>(logits) % sizeof(uint4) == 0 ? size / 8 : 0;
#pragma unroll 4
    for (int vector = threadIdx.x; vector < vectors; vector += kThreads) {
      const uint4 loaded = reinterpret_cast<const uint4*>(logits)[vector];
      const unsigned pairs[4] = {loaded.x, loaded.y, loaded.z, loaded.w};
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        visit(__uint_as_float(pairs[i] << 16), vector * 8 + 2 * i);
        visit(__uint_as_float(pairs[i] & 0xffff0000U), vector * 8 + 2 * i + 1);
      }
    }
    for (int token = vectors * 8 + threadIdx.x; token < size; token += kThreads) visit((*this)[token], token);
  }
};

/// Gives every thread the same result, combined in a fixed order.
template <class T, class Combine>
__device__ T over_block(T value, Combine combine) {
  __shared__ T of_warps[kThreads / 32];
  for (int step = 16; step > 0; step /= 2) value = combine(value, __shfl_xor_sync(kAllLanes, value, step));
  if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = value;
  __syncthreads();
  value = of_warps[threadIdx.x % 32];
  for (int step = 16; step > 0; step /= 2) value = combine(value, __shfl_xor_sync(kAllLanes, value, step));
  __syncthreads();
  return value;
}

/// The token with the highest score(logit, token), the lowest of equals.
template <class Score>
__device__ int best_token(const Row& row, Score score) {
  float best = -INFINITY;
  int best_at = 0;
  row.for_each([&](float logit, int token) {
    const float value = score(logit, token);
    if (value > best) {
      best = value;
      best_at = token;
    }
  });
  return token_of(over_block(rank_of(best, best_at), [](Rank x, Rank y) { return x > y ? x : y; }));
}

__device__ int likeliest_token(const Row& row) {
  return best_token(row, [](float logit, int /*token*/) { return logit; });
}

template <class Term>
__device__ float sum_over(const Row& row, Term term) {
  float sum = 0;
  row.for_each([&](float logit, int /*token*/) { sum += term(logit); });
  return over_block(sum, Sum{});
}

/// A Rank without the 16 bits that a bf16 logit leaves empty, shifted up to four whole digits.
__device__ Rank digits_of(float logit, int token) {
  const Rank rank = rank_of(logit, token);
  return (rank >> (kTokenBits + 16) << kTokenBits | rank % kMaxVocabulary) << 8;
}

/// Radix select: a bound that the digits of at least `count` tokens reach, found a digit at a time. The search ends
/// after `passes`, or once no more than `count + spare` tokens reach it.
__device__ Rank bound_of_best(const Row& row, int count, int spare, int passes) {
  __shared__ int bins[kBins];
  __shared__ int of_warps[kThreads / 32];
  __shared__ int found_bin;
  __shared__ int found_above;
  __shared__ int found_within;
  const int lane = threadIdx.x % 32;
  const int first_bin = kBins - 1 - threadIdx.x * kBinsPerThread;  // threads take the bins from the top down
  Rank bound = 0;
  int above = 0;
  for (int pass = 0; pass < passes; ++pass) {
    const int shift = (3 - pass) * kDigitBits;
    for (int i = 0; i < kBinsPerThread; ++i) bins[first_bin - i] = 0;
    __syncthreads();
    row.for_each([&](float logit, int token) {
      const Rank bin = (digits_of(logit, token) ^ bound) >> shift;
      if (bin < kBins) atomicAdd(&bins[bin], 1);
    });
    __syncthreads();

    int own = 0;
    for (int i = 0; i < kBinsPerThread; ++i) own += bins[first_bin - i];
    const int before_own = sum_before_lane(own);
    if (lane == 31) of_warps[threadIdx.x / 32] = before_own + own;
    __syncthreads();
    above += before_own;
    for (int warp = 0; warp < static_cast<int>(threadIdx.x) / 32; ++warp) above += of_warps[warp];
    for (int i = 0; i < kBinsPerThread; ++i) {
      const int within = bins[first_bin - i];
      if (above < count && above + within >= count) {
        found_bin = first_bin - i;
        found_above = above;
        found_within = within;
      }
      above += within;
    }
    __syncthreads();
    bound |= static_cast<Rank>(found_bin) << shift;
    above = found_above;
    if (above + found_within <= count + spare) break;
  }
  return bound;
}

__global__ void __launch_bounds__(kThreads) greedy_kernel(const Sample a) {
  const int token = likeliest_token({a.logits + blockIdx.x * a.stride, a.vocabulary});
  if (threadIdx.x == 0) a.tokens[blockIdx.x] = token;
}

/// Samples by Gumbel-max. If the winner lies outside the top-p nucleus then so does every token that is no likelier,
/// and the draw is repeated without them.
__global__ void __launch_bounds__(kThreads) sample_kernel(const Sample a) {
  const Row row{a.logits + blockIdx.x * a.stride, a.vocabulary};
  const uint64_t key = mix(a.keys[blockIdx.x / a.rows_per_key], a.positions[blockIdx.x]);
  const int likeliest = likeliest_token(row);
  const float top = row[likeliest];
  const auto scaled = [&](float logit) { return (logit - top) / a.temperature; };
  const Rank bound = a.top_k > 0 && a.top_k < a.vocabulary ? bound_of_best(row, a.top_k, 0, 2) >> 32 : 0;
  const auto in_top_k = [&](float logit) { return digits_of(logit, 0) >> 32 >= bound; };
  const auto mass_above = [&](float floor) {
    return sum_over(row, [&](float logit) { return logit > floor && in_top_k(logit) ? __expf(scaled(logit)) : 0; });
  };
  const float nucleus = a.top_p < 1 ? a.top_p * mass_above(-INFINITY) : 0;

  float floor = -INFINITY;
  const auto score = [&](float logit, int token) {
    if (!(logit > floor) || !in_top_k(logit) || scaled(logit) < -kNoiseRange) return -INFINITY;
    return scaled(logit) - logf(-log1pf(-uniform_draw(key, token)));
  };
  // Far cheaper than the score. The noise is below -log(draw), and most tokens need no draw.
  const auto falls_short = [&, factor = 1 / a.temperature](float logit, int token, float least) {
    const float missing = least - kBoundError - (logit - top) * factor;
    return missing > kNoiseRange || !in_top_k(logit) || missing > -__logf(uniform_draw(key, token));
  };
  const int tried = threadIdx.x > 0 && threadIdx.x < a.vocabulary ? threadIdx.x : likeliest;
  int winner = 0;
  do {
    const float least = over_block(score(row[tried], tried), Max{});
    winner = best_token(row, [&](float logit, int token) {
      return falls_short(logit, token, least) ? -INFINITY : score(logit, token);
    });
    if (!(row[winner] > floor)) break;  // the logits are not finite
    floor = row[winner];
  } while (a.top_p < 1 && floor < top && mass_above(floor) >= nucleus);
  if (threadIdx.x == 0) a.tokens[blockIdx.x] = winner;
}

__global__ void __launch_bounds__(kThreads) likeliest_kernel(const LikeliestTokens a) {
  __shared__ Rank gathered[kMaxCandidates + kSpareCandidates];
  __shared__ int gathered_count;
  const Row row{a.logits + blockIdx.x * a.stride, a.vocabulary};
  if (threadIdx.x == 0) gathered_count = 0;
  const float top = row[likeliest_token(row)];
  const float log_total = logf(sum_over(row, [&](float logit) { return __expf(logit - top); }));
  const Rank bound = bound_of_best(row, a.count, kSpareCandidates, 4);
  row.for_each([&](float logit, int token) {
    if (digits_of(logit, token) >= bound) gathered[atomicAdd(&gathered_count, 1)] = rank_of(logit, token);
  });
  __syncthreads();

  for (int i = threadIdx.x; i < gathered_count; i += kThreads) {
    int64_t place = 0;
    for (int other = 0; other < gathered_count; ++other) place += gathered[other] > gathered[i] ? 1 : 0;
    if (place >= a.count) continue;
    const int token = token_of(gathered[i]);
    place += static_cast<int64_t>(blockIdx.x) * a.count;
    a.tokens[place] = token;
    a.log_probs[place] = row[token] - top - log_total;
  }
}

}  // namespace

void run(const Sample& arguments, Stream stream) {
  launch(arguments.temperature > 0 ? sample_kernel : greedy_kernel, arguments.rows, kThreads, 0, stream, arguments);
}

void run(const LikeliestTokens& arguments, Stream stream) {
  launch(likeliest_kernel, arguments.rows, kThreads, 0, stream, arguments);
}

}  // namespace blockdraft::kernels
