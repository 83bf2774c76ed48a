#include "ops/decode/sampling.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>
#include <span>

#include <ATen/ops/empty.h>

#include "ops/launch.h"
#include "ops/parallel.h"

namespace blockdraft::ops {
namespace {

using Logits = std::span<const float>;

/// Calls work(row, its logits) for every row, on the CPU.
template <class Work>
void for_each_row(const Tensor& logits, const Work& work) {
  const Tensor floats = logits.cpu().to(at::kFloat).contiguous();
  for_each_in_parallel(logits.size(0), [&](int64_t row) {
    work(row, Logits(floats.const_data_ptr<float>() + row * logits.size(1), logits.size(1)));
  });
}

/// NaN never wins.
int32_t first_of_the_highest(Logits logits) {
  int32_t winner = 0;
  float best = -INFINITY;
  for (int32_t token = 0; token < std::ssize(logits); ++token) {
    if (logits[token] > best) [[unlikely]] {
      best = logits[token];
      winner = token;
    }
  }
  return winner;
}

/// Sorting needs an order, which NaN lacks.
Tensor without_nan(const Tensor& logits) { return logits.nan_to_num(-INFINITY, INFINITY, -INFINITY); }

/// The lowest logit that the limits let through.
float lowest_allowed(Logits logits, float top, const Sampling& sampling) {
  if (sampling.top_k == 0 && sampling.top_p == 1) return -INFINITY;
  std::vector<float> sorted(logits.begin(), logits.end());
  if (sampling.top_k > 0 && sampling.top_k < std::ssize(sorted)) {
    std::ranges::nth_element(sorted, sorted.begin() + sampling.top_k - 1, std::greater());
    std::erase_if(sorted, [last = sorted[sampling.top_k - 1]](float logit) { return logit < last; });
  }
  const auto weight = [&](float logit) { return std::exp((logit - top) / sampling.temperature); };
  const double total = std::transform_reduce(sorted.begin(), sorted.end(), 0.0, std::plus(), weight);
  // Tokens this unlikely hold less than the tail's share even all together, so they need no sorting.
  const double tail = (1 - sampling.top_p) * total / static_cast<double>(sorted.size());
  std::erase_if(sorted, [floor = top + sampling.temperature * std::log(tail)](float logit) { return logit < floor; });
  std::ranges::sort(sorted, std::greater());
  double missing = sampling.top_p * total;
  for (const float logit : sorted) {
    missing -= weight(logit);
    if (missing <= 0) return logit;
  }
  return sorted.empty() ? top : sorted.back();
}

/// Gumbel-max, which unlike a cumulative sum changes its choice with the logits' rounding only in a near tie.
int32_t draw(Logits logits, const Sampling& sampling, uint64_t position_key) {
  const float top = std::ranges::max(logits);
  const float lowest = lowest_allowed(logits, top, sampling);
  int32_t winner = 0;
  double best = -INFINITY;
  for (int32_t token = 0; token < std::ssize(logits); ++token) {
    const double scaled = (logits[token] - top) / sampling.temperature;
    if (logits[token] < lowest || scaled < -kernels::kNoiseRange) continue;
    const float uniform = kernels::uniform_draw(position_key, token);
    if (scaled - std::ilogb(uniform) * std::numbers::ln2 < best) continue;  // the noise is below -log(uniform)
    const double score = scaled - std::log(-std::log1p(-uniform));
    if (score > best) {
      best = score;
      winner = token;
    }
  }
  return winner;
}

bool has_kernel(const Tensor& logits) { return logits.size(1) <= kernels::kMaxVocabulary; }

}  // namespace

int64_t Sampling::key_for(uint64_t key) const {
  return static_cast<int64_t>(Random(seed, Purpose::kSampling, {static_cast<int64_t>(key)}).bits());
}

Tensor sample(const Backend& backend, const Tensor& logits, const Sampling& sampling, const Tensor& keys,
              const Tensor& positions) {
  const int64_t rows = logits.size(0);
  const bool is_greedy = sampling.temperature == 0;
  const int64_t rows_per_key = is_greedy ? 1 : rows / keys.size(0);
  if (backend.fuses("sample", has_kernel(logits))) {
    Tensor tokens = at::empty({rows}, logits.options().dtype(at::kInt));
    launch(backend, kernels::Sample{.logits = strided(logits),
                                    .stride = logits.stride(0),
                                    .rows = static_cast<int>(rows),
                                    .vocabulary = static_cast<int>(logits.size(1)),
                                    .temperature = static_cast<float>(sampling.temperature),
                                    .top_k = static_cast<int>(std::min(sampling.top_k, logits.size(1))),
                                    .top_p = static_cast<float>(sampling.top_p),
                                    .keys = dense(keys),
                                    .positions = dense(positions),
                                    .rows_per_key = static_cast<int>(rows_per_key),
                                    .tokens = dense(tokens)});
    return tokens;
  }
  const Tensor tokens = at::empty({rows}, at::kInt);
  auto* chosen = tokens.data_ptr<int32_t>();
  if (is_greedy) {
    for_each_row(logits, [&](int64_t row, Logits own) { chosen[row] = first_of_the_highest(own); });
  } else {
    const Tensor host_keys = keys.cpu();
    const Tensor host_positions = positions.cpu();
    for_each_row(without_nan(logits), [&](int64_t row, Logits own) {
      const int64_t key = host_keys.const_data_ptr<int64_t>()[row / rows_per_key];
      chosen[row] = draw(own, sampling, mix(key, host_positions.const_data_ptr<int32_t>()[row]));
    });
  }
  return tokens.to(logits.device());
}

Tensor greedy(const Backend& backend, const Tensor& logits) { return sample(backend, logits, {}, {}, {}); }

Candidates likeliest(const Backend& backend, const Tensor& logits, int64_t count) {
  TORCH_CHECK(count <= std::min<int64_t>(logits.size(1), kMaxCandidates), "Too many candidates: ", count);
  const int64_t rows = logits.size(0);
  if (backend.fuses("likeliest", has_kernel(logits))) {
    Candidates best{.tokens = at::empty({rows, count}, logits.options().dtype(at::kInt)),
                    .log_probs = at::empty({rows, count}, logits.options().dtype(at::kFloat))};
    launch(backend, kernels::LikeliestTokens{.logits = strided(logits),
                                             .stride = logits.stride(0),
                                             .rows = static_cast<int>(rows),
                                             .vocabulary = static_cast<int>(logits.size(1)),
                                             .count = static_cast<int>(count),
                                             .tokens = dense(best.tokens),
                                             .log_probs = dense(best.log_probs)});
    return best;
  }
  const Tensor best = at::empty({rows, count}, at::kInt);
  for_each_row(without_nan(logits), [&](int64_t row, Logits own) {
    std::vector<int32_t> order(own.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::partial_sort(order, order.begin() + count, {}, [&](int32_t id) { return std::pair(-own[id], id); });
    std::copy_n(order.begin(), count, best.data_ptr<int32_t>() + row * count);
  });
  const Tensor tokens = best.to(logits.device());
  return {.tokens = tokens, .log_probs = logits.log_softmax(1, at::kFloat).gather(1, tokens.to(at::kLong))};
}

}  // namespace blockdraft::ops
