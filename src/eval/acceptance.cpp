#include "eval/acceptance.h"

#include <algorithm>

namespace blockdraft {
namespace {

constexpr int64_t kLongestNgram = 3;
constexpr int64_t kLoopRepeats = 3;
constexpr int64_t kShortestLoop = 32;  // tokens, all repeats together

}  // namespace

std::vector<int32_t> replay_rounds(int64_t reply_start, int64_t length,
                                   const std::function<int64_t(int64_t)>& accepted) {
  std::vector<int32_t> rounds;
  for (int64_t anchor = reply_start; anchor + 1 < length; anchor += rounds.back()) {
    rounds.push_back(static_cast<int32_t>(std::min(accepted(anchor) + 1, length - 1 - anchor)));
  }
  return rounds;
}

Tokens lookup_draft(Tokens text, int64_t count) {
  for (int64_t n = std::min(kLongestNgram, std::ssize(text) - 1); n > 0; --n) {
    const auto match = std::ranges::find_end(text.first(text.size() - 1), text.last(n));
    if (match.empty()) continue;
    const Tokens following = text.subspan(match.end() - text.begin());
    return following.first(std::min(count, std::ssize(following)));
  }
  return {};
}

std::vector<int32_t> lookup_rounds(Tokens text, int64_t reply_start, int64_t block_size) {
  return replay_rounds(reply_start, std::ssize(text), [&](int64_t anchor) {
    return common_prefix(lookup_draft(text.first(anchor + 1), block_size - 1), text.subspan(anchor + 1));
  });
}

bool loops(Tokens reply) {
  for (int64_t period = 1; period * kLoopRepeats <= std::ssize(reply); ++period) {
    const int64_t stretch = std::max(period * kLoopRepeats, kShortestLoop);
    if (stretch > std::ssize(reply)) return false;
    const Tokens tail = reply.last(stretch);
    if (std::ranges::equal(tail.subspan(period), tail.first(stretch - period))) return true;
  }
  return false;
}

}  // namespace blockdraft
