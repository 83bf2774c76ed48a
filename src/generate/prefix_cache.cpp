#include "generate/prefix_cache.h"

namespace blockdraft {
namespace {

constexpr size_t kMostTexts = 4096;

}  // namespace

// In sorted order, the text that shares most with `tokens` is one of its two neighbours.
PrefixCache::Match PrefixCache::find(Tokens tokens) {
  Match match;
  auto best = texts_.end();
  const auto consider = [&](const auto& entry) {
    const int64_t shared = common_prefix(tokens, entry.first);
    if (shared > std::exchange(match.shared, std::max(match.shared, shared))) best = entry.second;
  };
  const auto after = sorted_.upper_bound(tokens);
  if (after != sorted_.begin()) consider(*std::prev(after));
  if (after != sorted_.end()) consider(*after);
  const bool lacks_window =
      window_ > 0 && best != texts_.end() && best->window.first > first_page_seen(match.shared, window_);
  const bool only_whole = needs_states_ || lacks_window;
  if (only_whole) best = longest_whole_text(tokens);
  if (best == texts_.end()) return match;
  texts_.splice(texts_.end(), texts_, best);
  return {&*best, only_whole ? std::ssize(best->tokens) : match.shared, match.shared};
}

/// The longest that `tokens` begins with, and that has a state if one is needed.
PrefixCache::Texts::iterator PrefixCache::longest_whole_text(Tokens tokens) {
  for (auto after = sorted_.upper_bound(tokens); after != sorted_.begin(); after = sorted_.upper_bound(tokens)) {
    const auto text = std::prev(after)->second;
    const int64_t shared = common_prefix(tokens, text->tokens);
    const bool is_prefix = shared == std::ssize(text->tokens);
    if (is_prefix && (text->state || !needs_states_)) return text;
    tokens = tokens.first(is_prefix ? shared - 1 : shared);
  }
  return texts_.end();
}

void PrefixCache::add(CachedText text) {
  pools_.pages.share(text.pages);
  pools_.window_pages.share(text.window.pages);
  if (const auto same = sorted_.find(text.tokens); same != sorted_.end()) {
    if (!text.state) text.state = std::exchange(same->second->state, {});
    drop(same->second);
  }
  if (texts_.size() == kMostTexts) evict();
  const auto added = texts_.insert(texts_.end(), std::move(text));
  sorted_.emplace(added->tokens, added);
}

bool PrefixCache::evict(const CachedText* kept) {
  return drop(std::ranges::find_if(texts_, [&](const CachedText& text) { return &text != kept; }));
}

bool PrefixCache::evict_a_state(const CachedText* kept) {
  return drop(std::ranges::find_if(texts_, [&](const CachedText& text) { return &text != kept && text.state; }));
}

bool PrefixCache::drop(Texts::iterator text) {
  if (text == texts_.end()) return false;
  pools_.pages.release(text->pages);
  pools_.window_pages.release(text->window.pages);
  if (text->state) pools_.places.release(text->state->place);
  sorted_.erase(text->tokens);
  texts_.erase(text);
  return true;
}

}  // namespace blockdraft
