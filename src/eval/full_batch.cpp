#include "eval/full_batch.h"

#include "generate/batch_size.h"

namespace blockdraft {
namespace {

int64_t step_width(const Drafter* drafter) { return drafter != nullptr ? drafter->config().drafts() + 1 : 1; }

int64_t pages_after(const std::vector<int32_t>& text, const Drafter* drafter, int64_t steps) {
  return pages_for(std::ssize(text) + steps * step_width(drafter));
}

/// In sliding layers every sequence has pages for its window and one chunk, so there a chunk is short.
int64_t chunk_tokens(const Target& target) {
  const bool slides = target.config().kv_group(/*sliding=*/true).layers > 0;
  return slides ? 4 * ops::kPageTokens : BatchLimits::on(target.backend()->device()).prefill_tokens;
}

}  // namespace

// The first place and the first page are the padding's.
CacheSize FullBatch::size_for(const Target& target, const Drafter* drafter, const TokenLists& texts, int64_t steps) {
  CacheSize size{.sequences = 1 + std::ssize(texts)};
  for (const auto& text : texts) {
    size.pages += pages_after(text, drafter, steps);
    size.pages_per_sequence = std::max(size.pages_per_sequence, pages_after(text, drafter, steps));
  }
  const int64_t longest = size.pages_per_sequence * ops::kPageTokens;
  size.window_pages =
      size.sequences * CacheSize::for_one_sequence(target.config(), longest, chunk_tokens(target)).window_pages;
  if (drafter != nullptr) size.tree_nodes = size.sequences * step_width(drafter);
  return size;
}

FullBatch::FullBatch(const Target& target, const Drafter* drafter, const Sampling& sampling, const TokenLists& texts,
                     int64_t steps)
    : speculates_(drafter != nullptr),
      passes_(target, drafter, size_for(target, drafter, texts, steps), sampling, exclusive_) {
  const int64_t chunk = chunk_tokens(target);
  int32_t next_page = 1;
  for (const auto& text : texts) {
    const auto place = static_cast<int32_t>(rows_.size() + 1);
    rows_.push_back({.place = place, .key = sampling.key_for(place)});
    for (int64_t index = 0; index < pages_after(text, drafter, steps); ++index) {
      passes_.map_page(/*sliding=*/false, place, index, next_page++);
    }
    for (int64_t start = 0; start < std::ssize(text); start += chunk) {
      const Tokens tokens = Tokens(text).subspan(start, std::min(chunk, std::ssize(text) - start));
      passes_.prefill({rows_.back()}, std::array{Chunk{tokens, place, static_cast<int32_t>(start)}});
    }
  }
}

Tensor FullBatch::step() {
  Tensor tokens = passes_.step(rows_, speculates_);
  if (!speculates_) {
    for (PassRow& row : rows_) row.deferred = ops::deferred_after_step(row.deferred);
  }
  return tokens;
}

}  // namespace blockdraft
