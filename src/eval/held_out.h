// What the whole target does once, before training: it answers the held-out prompts, and reads some training rows.
#pragma once

#include "data/dataset.h"
#include "generate/replies.h"

namespace blockdraft {

struct Questions {
  TokenLists prompts;
  ReplySettings settings;

  /// The prompts of the held-out rows, unless others are `given`. Replies to those run no longer than the rows'
  /// longest. Prompts that leave no room in a micro-batch are dropped.
  Questions(TokenLists given, const Dataset& data, ReplySettings replies, int64_t batch_tokens);

  /// Replies to the first prompts, as many as `most_tokens` allows.
  TokenLists answer(const Target& target, int64_t most_tokens, const Progress& progress) const;
  /// Each reply, as the trained part of a row that begins with its prompt.
  std::vector<Row> join(const TokenLists& replies, int64_t batch_tokens) const;
  std::string fingerprint() const;
};

/// The starts of a few training rows.
std::vector<Row> training_sample(const Dataset& data);

/// The share of the rows' trained tokens that the target finds likeliest. Refuses taps that hold only zeros.
double agreement(const Target& target, const std::vector<Row>& rows, const std::vector<int64_t>& taps);

}  // namespace blockdraft
