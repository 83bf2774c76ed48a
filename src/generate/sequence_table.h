// The sequences that are in a batch's caches, and the pages and places that each holds.
#pragma once

#include <memory>

#include "generate/batch_passes.h"
#include "generate/batch_size.h"
#include "generate/prefix_cache.h"

namespace blockdraft {

struct Sequence {
  int64_t id = 0;
  int64_t key = 0;
  std::vector<int32_t> tokens;  // the prompt and the reply, as far as the host has read it
  Reply reply;
  int64_t unread = 0;  // enqueued passes that add to the reply
  bool has_ended = false;
  bool is_suspect = false;  // its states were once not finite, so it shares no prefix, and no pass with other chunks

  /// In the caches, once the enqueued passes have run.
  struct Cached {
    StoredState state;
    std::vector<int32_t> pages;
    WindowPages window;
    int64_t length = 0;       // counts all drafts of a pass until that is read
    int64_t prefill_end = 0;  // from where it goes on a token at a time
    int64_t branch = 0;       // if above `length`, other prompts begin alike up to here, and want the text up to there
  };
  std::optional<Cached> cached;

  bool is_prefilling() const { return cached->length < cached->prefill_end; }
};
using SharedSequence = std::shared_ptr<Sequence>;

/// What it does to the caches is enqueued at once, so a page or place can be reused while passes are in flight.
class SequenceTable {
 public:
  SequenceTable(const BatchSize& size, BatchPasses& passes);

  /// Oldest first.
  const std::vector<SharedSequence>& running() const { return running_; }
  int64_t vacancies() const { return capacity_ - std::ssize(running_); }

  /// The longest cached prefix that leaves a token to run.
  PrefixCache::Match match(const Sequence& sequence);
  /// Starts it from `match`, with room for `extra` tokens after its own. False if there are too few pages.
  bool admit(const SharedSequence& sequence, const PrefixCache::Match& match, int64_t extra);
  /// Gives it pages for its next chunk, or else for `extra` more tokens, and frees those behind its window. False if
  /// there are too few.
  bool grow(Sequence& sequence, int64_t extra);
  /// Brings its recurrent state up to date.
  void settle(StoredState& state) const;

  /// After a chunk of its prompt has been enqueued, offers what it has to later prompts.
  void share_prefill(const Sequence& sequence);
  void forget_prefixes();
  /// If its reply has ended, its text stays cached for as long as nothing needs the space.
  void remove(Sequence& sequence);

 private:
  void continue_window(Sequence::Cached& cached, const WindowPages& text);
  int64_t window_pages_after(int64_t length, int64_t tokens) const;
  bool make_room(int64_t pages, int64_t window_pages, const CachedText* kept);
  int32_t take_place(const CachedText* kept);
  void append_page(Sequence::Cached& cached, int32_t page);
  void append_window_page(Sequence::Cached& cached, int32_t page);
  CachedText prefix_of(const Sequence& sequence, int64_t length) const;

  BatchPasses& passes_;
  int64_t capacity_;
  bool has_states_;
  int64_t window_;
  int64_t pass_tokens_;
  Pools pools_;
  PrefixCache prefixes_;
  std::vector<SharedSequence> running_;
};

/// A shorter prefix is not worth a copy of a state, or the wait for another prompt's pass.
constexpr int64_t kLeastSharedTokens = 16;

}  // namespace blockdraft
