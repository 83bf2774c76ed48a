// The prompts that a training run evaluates on. The target answers them once, before the first step.
#pragma once

#include "data/dataset.h"
#include "eval/eval_set.h"

namespace blockdraft {

class HeldOutPrompts {
 public:
  /// Those that are `given`, and those of the data's held-out rows. Replies to held-out rows run no longer than the
  /// longest that these rows had. Prompts that leave no space in `row_limit` tokens are dropped, and so are all but a
  /// few of those that are longer than a micro-batch.
  HeldOutPrompts(TokenLists given, const Dataset& data, ReplySettings settings, int64_t batch_tokens,
                 int64_t row_limit);

  int64_t size() const { return std::ssize(prompts_); }
  std::string fingerprint() const;

  /// Replies to the first prompts, as many as `most_tokens` allows.
  TokenLists answer(const ReplyGenerator& generate, int64_t most_tokens, const Progress& progress) const;
  /// The prompts with those replies, cut to the limit.
  EvalSet with_replies(const TokenLists& replies) const;

 private:
  TokenLists prompts_;
  ReplySettings settings_;
  int64_t batch_tokens_;
  int64_t row_limit_;
};

/// The starts of a few training rows, and of fewer if they are longer than a micro-batch.
std::vector<Row> training_sample(const Dataset& data, int64_t batch_tokens);

}  // namespace blockdraft
