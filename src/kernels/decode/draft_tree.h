// Growing a tree of drafts and walking it; ops/decode/draft_tree.h gives the meanings.
#pragma once

#include "kernels/decode/sampling.h"
#include "kernels/decode/step.h"

namespace blockdraft::kernels {

struct GrowTree {
  const int32_t* anchors;     // [sequences]
  const int32_t* candidates;  // [sequences, levels, count]
  const float* log_probs;     // the same
  int sequences;
  int levels;
  int count;
  int width;  // at most kMaxCandidates + 1
  int32_t* tokens;
  int32_t* depths;
  int32_t* paths;
};
void run(const GrowTree& arguments, Stream stream);

struct WalkTree {
  const int32_t* tokens;
  const int32_t* depths;
  const int32_t* paths;
  const int32_t* choices;
  int sequences;
  int width;
  int32_t* walked;
  int32_t* counts;
  int32_t* emitted;
  int32_t* last;
};
void run(const WalkTree& arguments, Stream stream);

}  // namespace blockdraft::kernels
