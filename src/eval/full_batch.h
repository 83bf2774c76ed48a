// A batch that stays full, as a server's does under a steady load. No sequence ends, and none joins.
#pragma once

#include "generate/batch_passes.h"

namespace blockdraft {

class FullBatch {
 public:
  /// The caches that `texts` need for so many steps. Without a drafter the steps are plain.
  static CacheSize size_for(const Target& target, const Drafter* drafter, const TokenLists& texts, int64_t steps);

  /// Prefills the texts, and chooses the token after each. Everything runs on the current stream.
  FullBatch(const Target& target, const Drafter* drafter, const Sampling& sampling, const TokenLists& texts,
            int64_t steps);

  /// One round of every sequence. -> as BatchPasses::step
  Tensor step();

 private:
  bool speculates_;
  std::mutex exclusive_;
  BatchPasses passes_;
  std::vector<PassRow> rows_;
};

}  // namespace blockdraft
