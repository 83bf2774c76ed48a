// Synthetic rows that teach a drafter to copy from its context. Real text repeats its prompt and itself, but in narrow
// data a drafter gets by with remembering the phrases, and then cannot repeat one that it has never seen.
#pragma once

#include "base/random.h"
#include "data/token_rows.h"

namespace blockdraft {

struct CopySettings {
  double share = 0;  // of all tokens
  int64_t vocabulary = 0;
  std::vector<int32_t> reserved;  // tokens that an exercise never holds, such as stop tokens and the mask
};

/// How much likelier an exercise's token is to be an anchor than one of the data. An anchor costs less than the tokens
/// that the target must read for it.
constexpr double kExerciseAnchorWeight = 2;

/// The tokens in one exercise, for micro-batches of this size.
int64_t exercise_length(int64_t batch_tokens);

/// Made-up text, and then stretches of it again in a random order. Only what can be copied is trained. The text mixes
/// tokens from the whole vocabulary with fragments of `sample`, a training row.
Row copy_exercise(int64_t length, std::span<const int32_t> sample, const CopySettings& settings, Random random);

}  // namespace blockdraft
