// Synthetic rows that teach a drafter to copy from its context. In narrow data a drafter gets by with remembering the
// phrases, and then cannot repeat one that it has never seen. An exercise is text that the target writes from two
// random tokens. It repeats its own names and phrases as real text does, and its subjects are too many to remember.
#pragma once

#include <algorithm>

#include "data/token_rows.h"

namespace blockdraft {

/// The target writes them all before the first step, so on large data they get less than their share.
constexpr int64_t kMostExercises = 8192;
constexpr int64_t kExerciseTokens = 192;
constexpr int64_t kOpeningTokens = 2;
constexpr double kExerciseTemperature = 0.6;

/// For micro-batches of this size.
constexpr int64_t exercise_tokens(int64_t batch_tokens) { return std::min(kExerciseTokens, batch_tokens); }

/// The random tokens that exercise `number` begins with. None is `reserved`, unless the whole vocabulary is.
std::vector<int32_t> exercise_opening(int64_t number, int64_t vocabulary, std::span<const int32_t> reserved,
                                      uint64_t seed);

/// Everything after the opening is trained.
Row exercise_row(std::vector<int32_t> text);

}  // namespace blockdraft
