#include "eval/held_out.h"

#include "base/random.h"

namespace blockdraft {
namespace {

constexpr int64_t kSampledRows = 24;
constexpr int64_t kSampledReplyTokens = 256;
constexpr int64_t kFewestReplies = 8;
constexpr int64_t kBatchesOfLongPrompts = 128;  // their tokens, as every evaluation runs the target on them
constexpr int64_t kShortestReplyLimit = 32;

void cut(Row& row, size_t most_tokens) {
  row.tokens.resize(std::min(row.tokens.size(), most_tokens));
  row.trained.resize(row.tokens.size());
}

}  // namespace

HeldOutPrompts::HeldOutPrompts(TokenLists given, const Dataset& data, ReplySettings settings, int64_t batch_tokens,
                               int64_t row_limit)
    : prompts_(std::move(given)), settings_(std::move(settings)), batch_tokens_(batch_tokens), row_limit_(row_limit) {
  int64_t longest = prompts_.empty() ? kShortestReplyLimit : batch_tokens;
  for (const Row& row : data.held_out()) {
    prompts_.emplace_back(row.prompt().begin(), row.prompt().end());
    longest = std::max(longest, std::ssize(row.tokens) - std::ssize(row.prompt()));
  }
  settings_.max_new_tokens = std::min(settings_.max_new_tokens, longest);
  int64_t long_prompts = 0;
  int64_t their_tokens = 0;
  std::erase_if(prompts_, [&](const auto& prompt) {
    if (prompt.empty() || std::ssize(prompt) + 2 > row_limit) return true;
    if (std::ssize(prompt) <= batch_tokens) return false;
    their_tokens += std::ssize(prompt);
    return ++long_prompts > kFewestReplies && their_tokens > kBatchesOfLongPrompts * batch_tokens;
  });
}

std::string HeldOutPrompts::fingerprint() const {
  uint64_t sum = 0;
  for (const auto& prompt : prompts_) sum = mix(sum, hash_tokens(prompt));
  return concat(std::hex, sum);
}

TokenLists HeldOutPrompts::answer(const ReplyGenerator& generate, int64_t most_tokens, const Progress& progress) const {
  ReplySettings limited = settings_;
  limited.max_new_tokens = std::min(settings_.max_new_tokens, most_tokens / kFewestReplies);
  std::vector<Prompt> keyed;
  for (const auto& prompt : std::span(prompts_).first(std::min(size(), most_tokens / limited.max_new_tokens))) {
    keyed.push_back({prompt, hash_tokens(prompt)});
  }
  TokenLists replies;
  for (Reply& reply : write_replies(generate, keyed, limited, "Answering the held-out prompts", progress)) {
    replies.push_back(std::move(reply.tokens));
  }
  return replies;
}

EvalSet HeldOutPrompts::with_replies(const TokenLists& replies) const {
  std::vector<Row> rows;
  for (size_t i = 0; i < std::min(prompts_.size(), replies.size()); ++i) {
    Row row = prompt_with_reply(prompts_[i], replies[i]);
    cut(row, row_limit_);
    if (row.has_anchor()) rows.push_back(std::move(row));
  }
  return {rows, batch_tokens_};
}

std::vector<Row> training_sample(const Dataset& data, int64_t batch_tokens) {
  std::vector<Row> rows = data.sample(kSampledRows);
  for (Row& row : rows) cut(row, row.prompt().size() + kSampledReplyTokens);
  size_t kept = 0;
  for (int64_t tokens = 0; kept < rows.size() && tokens < kSampledRows * batch_tokens; ++kept)
    tokens += std::ssize(rows[kept].tokens);
  rows.resize(kept);
  return rows;
}

}  // namespace blockdraft
