// What a run evaluates on, and what an evaluation finds.
#pragma once

#include "eval/eval_set.h"

namespace blockdraft {

struct EvalData {
  EvalSet held_out;
  EvalSet training;  // a sample of the training rows, replayed only after the last step to expose memorising

  // The batches of both are numbered together, the held-out ones first.
  int64_t batches() const { return held_out.size() + training.size(); }
  bool is_held_out(int64_t batch) const { return batch < held_out.size(); }
  const EvalSet& set_of(int64_t batch) const { return is_held_out(batch) ? held_out : training; }
  int64_t index_in_set(int64_t batch) const { return is_held_out(batch) ? batch : batch - held_out.size(); }
  const PackedRows& rows_of(int64_t batch) const { return set_of(batch).batches()[index_in_set(batch)]; }
};

struct EvalResult {
  RoundCounts held_out;
  RoundCounts training;
  Json sample;  // one reply with its rounds

  /// What the drafter is judged by.
  const RoundCounts& counts() const { return held_out.rounds() > 0 ? held_out : training; }
};

/// Whether a run's evaluations still improve.
struct Gains {
  double best = 0;  // acceptance length
  int64_t evaluations_since = 0;

  void add(double acceptance_length) {
    evaluations_since = acceptance_length > best ? 0 : evaluations_since + 1;
    best = std::max(best, acceptance_length);
  }
  /// A patience of 0 never runs out.
  bool exhausts(int64_t patience) const { return patience > 0 && evaluations_since >= patience; }
};

}  // namespace blockdraft
