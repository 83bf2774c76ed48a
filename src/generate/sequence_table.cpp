#include "generate/sequence_table.h"

namespace blockdraft {

SequenceTable::SequenceTable(const BatchSize& size, BatchPasses& passes)
    : passes_(passes),
      capacity_(size.sequences),
      has_states_(passes.state_shape().value_heads > 0),
      window_(size.window),
      pass_tokens_(size.pass_tokens),
      pools_{Pool(size.caches.pages), Pool(size.caches.window_pages), Pool(size.caches.sequences)},
      prefixes_(pools_, has_states_, window_) {}

PrefixCache::Match SequenceTable::match(const Sequence& sequence) {
  if (sequence.is_suspect) return {};
  return prefixes_.find(Tokens(sequence.tokens).first(sequence.tokens.size() - 1));
}

bool SequenceTable::admit(const SharedSequence& sequence, const PrefixCache::Match& match, int64_t extra) {
  const int64_t whole_pages = match.usable / ops::kPageTokens;
  const int64_t own_pages = pages_for(std::ssize(sequence->tokens) + extra) - whole_pages;
  const int64_t window_end = window_pages_after(match.usable, std::ssize(sequence->tokens) + extra - match.usable);
  // A page is left for each of the others, or the newcomer would soon be pushed out again.
  if (!make_room(own_pages + std::ssize(running_), window_ > 0 ? window_end - whole_pages + std::ssize(running_) : 0,
                 match.text)) {
    if (!running_.empty() || match.text == nullptr) return false;
    return admit(sequence, {}, extra);  // the rest of that text is in the way
  }
  Sequence::Cached& cached = sequence->cached.emplace(Sequence::Cached{
      .state = {take_place(match.text)}, .length = match.usable, .prefill_end = std::ssize(sequence->tokens)});
  for (int64_t index = 0; index < whole_pages; ++index) append_page(cached, match.text->pages[index]);
  pools_.pages.share(cached.pages);
  for (int64_t index = 0; index < own_pages; ++index) append_page(cached, pools_.pages.take());
  const bool ends_within_page = match.usable % ops::kPageTokens > 0;
  if (ends_within_page) passes_.copy_page(/*sliding=*/false, match.text->pages[whole_pages], cached.pages[whole_pages]);
  if (window_ > 0 && match.text != nullptr) continue_window(cached, match.text->window);
  while (cached.window.end() < window_end) append_window_page(cached, pools_.window_pages.take());
  if (has_states_ && match.text != nullptr) {
    settle(*match.text->state);
    passes_.copy_state(match.text->state->place, cached.state.place);
  }
  if (match.shared >= match.usable + kLeastSharedTokens) cached.branch = match.shared;
  running_.push_back(sequence);
  return true;
}

/// Shares the whole pages of the text's window, and copies the last if the sequence will write to it.
void SequenceTable::continue_window(Sequence::Cached& cached, const WindowPages& text) {
  const int64_t whole_pages = cached.length / ops::kPageTokens;
  cached.window.first = first_page_seen(cached.length, window_);
  for (const int32_t page : text.part(cached.window.first, whole_pages).pages) append_window_page(cached, page);
  pools_.window_pages.share(cached.window.pages);
  if (cached.length % ops::kPageTokens == 0) return;
  append_window_page(cached, pools_.window_pages.take());
  passes_.copy_page(/*sliding=*/true, text.pages[whole_pages - text.first], cached.window.pages.back());
}

bool SequenceTable::grow(Sequence& sequence, int64_t extra) {
  Sequence::Cached& cached = *sequence.cached;
  // A page more is kept than the window needs, since the length may count drafts that will be rejected.
  for (; window_ > 0 && cached.window.first < first_page_seen(cached.length - ops::kPageTokens, window_);
       ++cached.window.first) {
    pools_.window_pages.release(cached.window.pages.front());
    cached.window.pages.erase(cached.window.pages.begin());
  }
  const int64_t tokens = std::max<int64_t>(cached.prefill_end - cached.length, 0) + extra;
  const int64_t pages = pages_for(cached.length + tokens);
  const int64_t window_end = window_pages_after(cached.length, tokens);
  if (!make_room(pages - std::ssize(cached.pages), window_end - cached.window.end(), nullptr)) return false;
  while (std::ssize(cached.pages) < pages) append_page(cached, pools_.pages.take());
  while (cached.window.end() < window_end) append_window_page(cached, pools_.window_pages.take());
  return true;
}

/// Where a sequence's window pages must end for its next pass, which takes as many of `tokens` as it can.
int64_t SequenceTable::window_pages_after(int64_t length, int64_t tokens) const {
  return window_ > 0 ? pages_for(length + std::min(tokens, pass_tokens_)) : 0;
}

void SequenceTable::settle(StoredState& state) const {
  passes_.settle_state(state.place, std::exchange(state.deferred, 0));
}

void SequenceTable::share_prefill(const Sequence& sequence) {
  const Sequence::Cached& cached = *sequence.cached;
  if (sequence.is_suspect || (cached.length != cached.branch && sequence.is_prefilling())) return;
  CachedText text = prefix_of(sequence, cached.length);
  if (has_states_ && cached.length == cached.branch) {
    text.state = {take_place(nullptr)};
    passes_.copy_state(cached.state.place, text.state->place);
  }
  prefixes_.add(std::move(text));
}

void SequenceTable::forget_prefixes() {
  while (prefixes_.evict()) {
  }
}

void SequenceTable::remove(Sequence& sequence) {
  const Sequence::Cached& cached = *sequence.cached;
  // Drafts that were accepted after the reply's end cannot be taken out of a state again.
  const bool keeps_state = has_states_ && sequence.has_ended && cached.length <= std::ssize(sequence.tokens);
  if (sequence.has_ended) {
    CachedText text = prefix_of(sequence, std::min(cached.length, std::ssize(sequence.tokens)));
    text.is_answered = true;
    if (keeps_state) text.state = cached.state;
    prefixes_.add(std::move(text));
  }
  if (!keeps_state) pools_.places.release(cached.state.place);
  pools_.pages.release(cached.pages);
  pools_.window_pages.release(cached.window.pages);
  sequence.cached.reset();
  std::erase_if(running_, [&](const SharedSequence& each) { return each.get() == &sequence; });
}

bool SequenceTable::make_room(int64_t pages, int64_t window_pages, const CachedText* kept) {
  while (pools_.pages.available() < pages || pools_.window_pages.available() < window_pages) {
    if (!prefixes_.evict(kept)) return false;
  }
  return true;
}

/// There are two more places than sequences, so one is free or holds a state that can go.
int32_t SequenceTable::take_place(const CachedText* kept) {
  TORCH_CHECK(pools_.places.available() > 0 || prefixes_.evict_a_state(kept), "No place is left for a sequence");
  return pools_.places.take();
}

void SequenceTable::append_page(Sequence::Cached& cached, int32_t page) {
  passes_.map_page(/*sliding=*/false, cached.state.place, std::ssize(cached.pages), page);
  cached.pages.push_back(page);
}

void SequenceTable::append_window_page(Sequence::Cached& cached, int32_t page) {
  passes_.map_page(/*sliding=*/true, cached.state.place, cached.window.end(), page);
  cached.window.pages.push_back(page);
}

CachedText SequenceTable::prefix_of(const Sequence& sequence, int64_t length) const {
  const WindowPages& window = sequence.cached->window;
  const std::vector<int32_t>& pages = sequence.cached->pages;
  return {.tokens = {sequence.tokens.begin(), sequence.tokens.begin() + length},
          .pages = {pages.begin(), pages.begin() + pages_for(length)},
          .window = window_ > 0 ? window.part(window.first, pages_for(length)) : window};
}

}  // namespace blockdraft
