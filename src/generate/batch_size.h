// How a batch divides its memory between recurrent states, of which each sequence takes one, and pages.
#pragma once

#include "generate/cache_size.h"

namespace blockdraft {

struct BatchLimits {
  int64_t sequences;       // beyond this a step's cost grows with its size
  int64_t prefill_tokens;  // in one pass
  int64_t tree_nodes;      // beyond this speculation does not pay
  int64_t cache_bytes;

  /// For one of `groups` of sequences, which share the devices of a cut target.
  static BatchLimits on(at::Device device, int64_t groups = 1);
};

/// What the prompts so far call for.
struct BatchDemand {
  int64_t sequences = 0;
  int64_t longest = 0;  // tokens that one may come to hold
  int64_t mean = 0;     // tokens that one is expected to hold at its end
  int64_t tree_nodes = 0;
  int64_t pass_tokens = 0;  // the most in one pass
  int64_t mean_reply = 0;   // the part of `mean` that is written, and so takes its pages gradually
};

struct BatchSize {
  int64_t sequences = 0;  // that run at once. The caches have a few more places, for padding and for prefixes
  CacheSize caches;
  int64_t pass_tokens = 0;
  int64_t window = 0;  // of the sliding layers; 0 if there are none
};

/// Of a cache that holds one sequence of `tokens`: with one in reserve, one to copy a prefix's end from, and padding's.
inline int64_t least_pages(int64_t tokens) { return pages_for(tokens) + 3; }
/// The same for the sliding layers.
int64_t least_window_pages(int64_t tokens, int64_t window, int64_t pass_tokens);

/// It takes no more of `room`, or of `devices`, than the demand could use, and always holds one sequence of the
/// longest.
BatchSize fit_batch(const CacheCosts& costs, const BatchDemand& demand, int64_t room, const CacheRoom& devices = {});

}  // namespace blockdraft
