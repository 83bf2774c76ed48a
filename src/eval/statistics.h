// What the rounds of many replies add up to.
#pragma once

#include <string>
#include <vector>

#include "base/json.h"

namespace blockdraft {

struct ReplyRounds {
  std::string source;
  int64_t reply_start = 0;      // the first round's anchor
  std::vector<int32_t> rounds;  // the tokens that each commits
};

/// How many rounds committed each number of tokens.
class RoundCounts {
 public:
  /// For rounds that draft so many tokens, and so commit from 1 to drafts + 1.
  explicit RoundCounts(int64_t drafts = 0) : by_length_(drafts + 2) {}
  /// From `by_length`, after workers have added theirs up.
  explicit RoundCounts(std::vector<int64_t> by_length) : by_length_(std::move(by_length)) {}

  void add(const std::vector<int32_t>& rounds);
  RoundCounts& operator+=(const RoundCounts& other);

  const std::vector<int64_t>& by_length() const { return by_length_; }
  int64_t rounds() const;
  /// Tokens for each round; 1 if there was none.
  double acceptance_length() const;
  /// For each drafted position, the share of rounds that accepted it.
  std::vector<double> acceptance_by_position() const;

 private:
  std::vector<int64_t> by_length_;
};

/// An object with
///   acceptance_length, tokens, rounds, replies   tokens / rounds, or null if there was no round
///   interval                                     of 95%, from resampling whole replies; null for fewer than two
///   mean_of_replies                              the mean of each reply's own acceptance length
///   by_position                                  for each draft position, the share of rounds that accept it
///   by_source, by_context                        lists of the first five keys, with `source`, or `from` and `to`
Json summarise_rounds(const std::vector<ReplyRounds>& replies, int64_t drafts);

}  // namespace blockdraft
