// Texts whose pages are still in the caches, so that a prompt which begins alike need not be run from its start.
#pragma once

#include <algorithm>
#include <list>
#include <map>
#include <optional>

#include "generate/cache_size.h"
#include "generate/pool.h"
#include "generate/request.h"

namespace blockdraft {

/// A recurrent state, in the caches' place for a sequence.
struct StoredState {
  int32_t place = 0;
  int32_t deferred = 0;  // updates that it still lacks
};

/// The pages of a text in the sliding layers, which keep only its end.
struct WindowPages {
  int64_t first = 0;  // the index of pages[0] within the text
  std::vector<int32_t> pages;

  int64_t end() const { return first + std::ssize(pages); }
  /// Those with the indices [from, to).
  WindowPages part(int64_t from, int64_t to) const {
    return {from, {pages.begin() + (from - first), pages.begin() + (to - first)}};
  }
};

/// What sequences and cached texts hold parts of.
struct Pools {
  Pool pages;
  Pool window_pages;
  Pool places;
};

struct CachedText {
  std::vector<int32_t> tokens;
  std::vector<int32_t> pages;
  WindowPages window;
  std::optional<StoredState> state;  // after its last token
  bool is_answered = false;          // it ends with a whole reply, which a chat's next turn may continue
};

/// Keys and values serve any prefix of a text whose window it still has. A recurrent state serves only the whole of it.
class PrefixCache {
 public:
  /// `window` is that of the sliding layers, or 0 if there are none.
  PrefixCache(Pools& pools, bool needs_states, int64_t window)
      : pools_(pools), needs_states_(needs_states), window_(window) {}

  struct Match {
    CachedText* text = nullptr;  // valid until it is evicted
    int64_t usable = 0;          // tokens to go on from
    int64_t shared = 0;          // with any text, whether or not it can serve them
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

  Texts::iterator longest_whole_text(Tokens tokens);
  bool drop(Texts::iterator text);

  Pools& pools_;
  bool needs_states_;
  int64_t window_;
  Texts texts_;  // the last is the latest used
  std::map<Tokens, Texts::iterator, Before> sorted_;
};

}  // namespace blockdraft
