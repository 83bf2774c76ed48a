#include "data/copy_exercises.h"

#include <algorithm>
#include <cmath>

#include "base/random.h"

namespace blockdraft {
namespace {

constexpr double kZipfOffset = 256;

/// A tokenizer numbers its tokens roughly by frequency, so this follows Zipf's law over natural text.
int32_t frequent_token(int64_t vocabulary, Random& random) {
  const double id =
      kZipfOffset * std::expm1(random.uniform() * std::log1p(static_cast<double>(vocabulary) / kZipfOffset));
  return static_cast<int32_t>(std::min(static_cast<int64_t>(id), vocabulary - 1));
}

}  // namespace

std::vector<int32_t> exercise_opening(int64_t number, int64_t vocabulary, std::span<const int32_t> reserved,
                                      uint64_t seed) {
  Random random(seed, Purpose::kExercises, {number});
  std::vector<int32_t> opening;
  while (std::ssize(opening) < kOpeningTokens) {
    const int32_t token = frequent_token(vocabulary, random);
    if (std::ranges::count(reserved, token) == 0 || std::ssize(reserved) >= vocabulary) opening.push_back(token);
  }
  return opening;
}

Row exercise_row(std::vector<int32_t> text) {
  std::vector<uint8_t> trained(kOpeningTokens, 0);
  trained.resize(text.size(), 1);
  return {std::move(text), std::move(trained)};
}

}  // namespace blockdraft
