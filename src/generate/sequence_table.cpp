#include "generate/sequence_table.h"

namespace blockdraft {

SequenceTable::SequenceTable(const BatchSize& size, BatchPasses& passes)
    : passes_(passes),
      capacity_(size.sequences),
      has_states_(passes.states().states.size(0) > 0),
      pages_(size.caches.pages),
      places_(size.caches.sequences),
      prefixes_(pages_, places_, has_states_) {}

PrefixCache::Match SequenceTable::match(const Sequence& sequence) {
  if (sequence.is_suspect) return {};
  return prefixes_.find(Tokens(sequence.tokens).first(sequence.tokens.size() - 1));
}

bool SequenceTable::admit(const SharedSequence& sequence, const PrefixCache::Match& match, int64_t extra) {
  const int64_t whole_pages = match.usable / ops::kPageTokens;
  const int64_t own_pages = pages_for(std::ssize(sequence->tokens) + extra) - whole_pages;
  // A page is left for each of the others, or the newcomer would soon be pushed out again.
  if (!make_room(own_pages + std::ssize(running_), match.text)) {
    if (!running_.empty() || match.text == nullptr) return false;
    return admit(sequence, {}, extra);  // the rest of that text is in the way
  }
  Sequence::Cached& cached = sequence->cached.emplace(Sequence::Cached{
      .state = {take_place(match.text)}, .length = match.usable, .prefill_end = std::ssize(sequence->tokens)});
  for (int64_t index = 0; index < whole_pages; ++index) append_page(cached, match.text->pages[index]);
  pages_.share(cached.pages);
  for (int64_t index = 0; index < own_pages; ++index) append_page(cached, pages_.take());
  if (match.usable % ops::kPageTokens > 0) passes_.copy_page(match.text->pages[whole_pages], cached.pages[whole_pages]);
  if (has_states_ && match.text != nullptr) {
    settle(*match.text->state);
    passes_.states().copy(match.text->state->place, cached.state.place);
  }
  if (match.shared >= match.usable + kLeastSharedTokens) cached.branch = match.shared;
  running_.push_back(sequence);
  return true;
}

bool SequenceTable::grow(Sequence& sequence, int64_t extra) {
  Sequence::Cached& cached = *sequence.cached;
  while (std::ssize(cached.pages) < pages_for(cached.length + extra)) {
    if (!make_room(1, nullptr)) return false;
    append_page(cached, pages_.take());
  }
  return true;
}

void SequenceTable::settle(StoredState& state) const {
  passes_.states().settle(state.place, std::exchange(state.deferred, 0));
}

void SequenceTable::share_prefill(const Sequence& sequence) {
  const Sequence::Cached& cached = *sequence.cached;
  if (sequence.is_suspect || (cached.length != cached.branch && sequence.is_prefilling())) return;
  CachedText text = prefix_of(sequence, cached.length);
  if (cached.length == cached.branch) {
    text.state = {take_place(nullptr)};
    passes_.states().copy(cached.state.place, text.state->place);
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
  if (!keeps_state) places_.release(cached.state.place);
  pages_.release(cached.pages);
  sequence.cached.reset();
  std::erase_if(running_, [&](const SharedSequence& each) { return each.get() == &sequence; });
}

bool SequenceTable::make_room(int64_t pages, const CachedText* kept) {
  while (pages_.available() < pages) {
    if (!prefixes_.evict(kept)) return false;
  }
  return true;
}

/// There are two more places than sequences, so one is free or holds a state that can go.
int32_t SequenceTable::take_place(const CachedText* kept) {
  TORCH_CHECK(places_.available() > 0 || prefixes_.evict_a_state(kept), "No place is left for a sequence");
  return places_.take();
}

void SequenceTable::append_page(Sequence::Cached& cached, int32_t page) {
  passes_.map_page(cached.state.place, std::ssize(cached.pages), page);
  cached.pages.push_back(page);
}

CachedText SequenceTable::prefix_of(const Sequence& sequence, int64_t length) {
  const std::vector<int32_t>& pages = sequence.cached->pages;
  return {.tokens = {sequence.tokens.begin(), sequence.tokens.begin() + length},
          .pages = {pages.begin(), pages.begin() + pages_for(length)}};
}

}  // namespace blockdraft
