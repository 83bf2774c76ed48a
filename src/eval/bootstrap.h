// Intervals for figures that are pooled over replies. Rounds of one reply are not independent, so whole replies are
// resampled.
#pragma once

#include <functional>
#include <span>

#include "base/json.h"

namespace blockdraft {

/// The tokens and rounds of one reply, or of several.
struct Total {
  int64_t tokens = 0;
  int64_t rounds = 0;

  void operator+=(const Total& other) {
    tokens += other.tokens;
    rounds += other.rounds;
  }
  double ratio() const { return static_cast<double>(tokens) / static_cast<double>(rounds); }
};

/// The acceptance length of the replies at `indices`, which may repeat.
double pooled_ratio(std::span<const Total> replies, std::span<const int64_t> indices);

/// The 95% interval of `figure`, which is given the indices of a resampling of the replies. Null for fewer than two.
Json bootstrap_interval(int64_t replies, const std::function<double(std::span<const int64_t>)>& figure);

}  // namespace blockdraft
