#include "data/copy_exercises.h"

#include <algorithm>
#include <cmath>

namespace blockdraft {
namespace {

constexpr int64_t kLength = 128;
constexpr double kOriginalShare = 0.3;  // of an exercise; the rest repeats it
constexpr double kFragmentShare = 0.3;  // of the draws that make the original
constexpr int64_t kLongestFragment = 3;
constexpr int64_t kShortestRepeat = 8;
constexpr int64_t kLongestRepeat = 32;
constexpr int64_t kCueTokens = 1;  // begin a repeat and are not trained. The first anchor follows them
constexpr double kZipfOffset = 256;

/// A tokenizer numbers its tokens roughly by frequency, so this follows Zipf's law over natural text.
int32_t frequent_token(int64_t vocabulary, Random& random) {
  const double id =
      kZipfOffset * std::expm1(random.uniform() * std::log1p(static_cast<double>(vocabulary) / kZipfOffset));
  return static_cast<int32_t>(std::min(static_cast<int64_t>(id), vocabulary - 1));
}

std::vector<int32_t> made_up_text(int64_t length, std::span<const int32_t> sample, const CopySettings& settings,
                                  Random& random) {
  std::vector<int32_t> text;
  const auto add = [&](int32_t token) {
    // A vocabulary that is all reserved, as in a toy model, must not loop for ever.
    if (std::ranges::count(settings.reserved, token) == 0 || std::ssize(settings.reserved) >= settings.vocabulary) {
      text.push_back(token);
    }
  };
  while (std::ssize(text) < length) {
    if (random.uniform() < kFragmentShare && !sample.empty()) {
      const std::span<const int32_t> rest = sample.subspan(random.below(std::ssize(sample)));
      std::ranges::for_each(rest.first(std::min(1 + random.below(kLongestFragment), std::ssize(rest))), add);
    } else {
      add(frequent_token(settings.vocabulary, random));
    }
  }
  text.resize(length);
  return text;
}

}  // namespace

int64_t exercise_length(int64_t batch_tokens) { return std::min(kLength, batch_tokens); }

Row copy_exercise(int64_t length, std::span<const int32_t> sample, const CopySettings& settings, Random random) {
  const auto original_length = static_cast<int64_t>(std::ceil(kOriginalShare * static_cast<double>(length)));
  const std::vector<int32_t> original = made_up_text(original_length, sample, settings, random);
  Row row{.tokens = original, .trained = std::vector<uint8_t>(original_length)};
  while (std::ssize(row.tokens) < length) {
    const int64_t size =
        std::min(kShortestRepeat + random.below(kLongestRepeat - kShortestRepeat + 1), original_length);
    const auto start = original.begin() + random.below(original_length - size + 1);
    row.trained.resize(row.tokens.size() + kCueTokens, 0);
    row.tokens.insert(row.tokens.end(), start, start + size);
    row.trained.resize(row.tokens.size(), 1);
  }
  row.tokens.resize(length);
  row.trained.resize(length);
  return row;
}

}  // namespace blockdraft
