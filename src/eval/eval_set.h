// The rows on which acceptance length is measured during training, by exact replay.
#pragma once

#include <ATen/core/Tensor.h>

#include "base/json.h"
#include "data/packing.h"

namespace blockdraft {

/// How many rounds committed each number of tokens.
struct RoundCounts {
  std::vector<int64_t> by_length;

  int64_t rounds() const;
  /// Tokens for each round; 1 if there was none.
  double acceptance_length() const;
  /// For each drafted position, the share of rounds that accepted it.
  std::vector<double> acceptance_by_position() const;
};

struct ExamResult {
  RoundCounts held_out;
  RoundCounts seen;
  Json sample;  // one held-out reply with its rounds
};

class Exam {
 public:
  Exam() = default;
  /// `held_out` are replies of the target. `seen` are training rows, replayed only at the end to expose memorising.
  /// `block_size` counts the anchor and the tokens drafted after it.
  Exam(const std::vector<Row>& held_out, const std::vector<Row>& seen, int64_t batch_tokens, int64_t block_size);

  /// The held-out batches come first.
  const std::vector<PackedRows>& batches() const { return batches_; }
  int64_t held_out_batches() const { return held_out_batches_; }

  /// What one worker has found so far.
  struct Sheet {
    at::Tensor counts;  // [held out or seen, round length] fp32 on the host, so that workers can add theirs up
    Json sample;
  };
  Sheet blank_sheet() const;
  /// guesses [candidates, block_size - 1] int32 on the host: the draft at every anchor that the batch allows.
  void record_event(int64_t batch, const at::Tensor& guesses, Sheet& sheet) const;
  static ExamResult result(const Sheet& sheet);

  /// What n-gram lookup gets on the held-out replies, with as many drafted tokens.
  double lookup_acceptance_length() const;
  /// The share of the held-out replies that end in a loop.
  double looping_share() const;

 private:
  std::vector<PackedRows> batches_;
  int64_t held_out_batches_ = 0;
  int64_t block_size_ = 0;
};

}  // namespace blockdraft
