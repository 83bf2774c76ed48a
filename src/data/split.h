// Which conversations a run holds out, in a form that outlasts the data they were drawn from.
#pragma once

#include <unordered_set>

#include "base/json.h"
#include "data/token_rows.h"

namespace blockdraft {

/// Values of `hash_tokens`.
using PromptHashes = std::unordered_set<uint64_t>;

class Split {
 public:
  static Split from_json(const Config& recorded);
  /// It keeps only the prompt of each row.
  Json to_json() const;

  /// `row` stands for its conversation in evaluations.
  void hold_out(uint64_t conversation, Row row);
  bool holds_out(uint64_t conversation) const { return conversations_.contains(conversation); }
  /// Other data may have the same prompt under another conversation.
  bool holds_out_prompt_of(const Row& row) const { return prompts_.contains(hash_tokens(row.prompt())); }
  const std::vector<Row>& rows() const { return rows_; }

 private:
  std::vector<Row> rows_;
  std::unordered_set<uint64_t> conversations_;
  PromptHashes prompts_;
};

}  // namespace blockdraft
