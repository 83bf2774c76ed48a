// The replies on which acceptance length is measured, packed into batches.
#pragma once

#include "base/progress.h"
#include "data/packing.h"
#include "eval/statistics.h"
#include "generate/replies.h"

namespace blockdraft {

/// The replies to `prompts`, in their order. `task` names the work in `progress`.
std::vector<Reply> write_replies(const ReplyGenerator& generate, const std::vector<Prompt>& prompts,
                                 const ReplySettings& settings, std::string_view task, const Progress& progress);

/// A row whose trained part is `reply`.
Row prompt_with_reply(Tokens prompt, Tokens reply);

/// A run of trained tokens in a row is a reply. One of a single token has no round, and is not counted.
class EvalSet {
 public:
  EvalSet() = default;
  /// Packs the rows into batches of up to `batch_tokens`. A longer row is a batch by itself.
  EvalSet(const std::vector<Row>& rows, int64_t batch_tokens);

  const std::vector<PackedRows>& batches() const { return batches_; }
  int64_t size() const { return std::ssize(batches_); }

  /// The rounds of each reply in a batch. accepted [candidates] int32 on the host is one row of `accepted_drafts`.
  /// Rows that start at an index in `left_out` are passed over.
  std::vector<ReplyRounds> replay(int64_t batch, const at::Tensor& accepted,
                                  std::span<const int32_t> left_out = {}) const;
  /// The first reply of a batch, after its prompt, with the given rounds: an example for the report.
  Json describe_first_reply(int64_t batch, const std::vector<int32_t>& rounds) const;

  /// The rounds of n-gram lookup on all replies, if it drafts so many tokens at a time.
  RoundCounts lookup_rounds(int64_t drafts) const;
  int64_t replies() const;
  /// How many replies end in a loop.
  int64_t looping() const;

 private:
  /// Indices into a batch's tokens.
  struct ReplySpan {
    int32_t row_start = 0;
    int32_t start = 0;
    int32_t end = 0;
  };

  Tokens tokens(int64_t batch, int32_t start, int32_t end) const;

  std::vector<PackedRows> batches_;
  std::vector<std::vector<ReplySpan>> replies_;  // of each batch
};

}  // namespace blockdraft
