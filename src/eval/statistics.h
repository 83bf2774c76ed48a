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

/// An object with
///   acceptance_length, tokens, rounds, replies   tokens / rounds, or null if there was no round
///   interval                                     of 95%, from resampling whole replies; null for fewer than two
///   mean_of_replies                              the mean of each reply's own acceptance length
///   by_position                                  for each draft position, the share of rounds that accept it
///   by_source, by_context                        lists of the first five keys, with `source`, or `from` and `to`
Json summarise_rounds(const std::vector<ReplyRounds>& replies, int64_t block_size);

}  // namespace blockdraft
