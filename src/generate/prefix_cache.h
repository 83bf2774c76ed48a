// Texts whose pages are still in the caches, so that a prompt which begins alike need not be run from its start.
#pragma once

#include <algorithm>
#include <list>
#include <map>
#include <optional>

#include "generate/pool.h"
#include "generate/request.h"

namespace blockdraft {

/// A recurrent state, in the caches' place for a sequence.
struct StoredState {
  int32_t place = 0;
  int32_t deferred = 0;  // updates that it still lacks
};

struct CachedText {
  std::vector<int32_t> tokens;
  std::vector<int32_t> pages;
  std::optional<StoredState> state;  // after its last token
  bool is_answered = false;          // it ends with a whole reply, which a chat's next turn may continue
};

/// Keys and values serve any prefix of a text. A recurrent state serves only the whole of it.
class PrefixCache {
 public:
  PrefixCache(Pool& pages, Pool& places, bool needs_states)
      : pages_(pages), places_(places), needs_states_(needs_states) {}

  struct Match {
    CachedText* text = nullptr;  // valid until it is evicted
    int64_t usable = 0;          // tokens to go on from
    int64_t shared = 0;          // with any text, whether or not it has a state there
  };
  /// It counts as a use of the text that it finds.
  Match find(Tokens tokens);

  /// Shares the text's pages, and takes over its state.
  void add(CachedText text);

  // Each drops the text that was used longest ago, but never `kept`, and says whether there was one.
  bool evict(const CachedText* kept = nullptr);
  bool evict_a_state(const CachedText* kept = nullptr);

 private:
  using Texts = std::list<CachedText>;
  struct Before {
    bool operator()(Tokens first, Tokens second) const { return std::ranges::lexicographical_compare(first, second); }
  };

  Texts::iterator longest_prefix_with_state(Tokens tokens);
  bool drop(Texts::iterator text);

  Pool& pages_;
  Pool& places_;
  bool needs_states_;
  Texts texts_;  // the last is the latest used
  std::map<Tokens, Texts::iterator, Before> sorted_;
};

}  // namespace blockdraft
