#include "eval/held_out.h"

#include <ATen/TensorOperators.h>

#include "base/random.h"
#include "data/tables.h"
#include "ops/loss/head.h"

namespace blockdraft {
namespace {

constexpr int64_t kSampledRows = 24;
constexpr int64_t kSampledReplyTokens = 256;
constexpr int64_t kFewestReplies = 8;
constexpr int64_t kHeadRows = 512;
constexpr int64_t kShortestReplyLimit = 32;

void require_signal(const Tensor& features, const std::vector<int64_t>& taps, const Row& row) {
  const Tensor alive = features.unflatten(1, {std::ssize(taps), -1}).ne(0).any(2).any(0).cpu();
  for (int64_t tap = 0; tap < std::ssize(taps); ++tap) {
    require(alive[tap].item<bool>(), row.origin, " gives only zeros in the target's layer ", taps[tap],
            ", so nothing can be learned from it. Check the target's weights.");
  }
}

}  // namespace

Questions::Questions(TokenLists given, const Dataset& data, ReplySettings replies, int64_t batch_tokens)
    : prompts(std::move(given)), settings(std::move(replies)) {
  int64_t longest = prompts.empty() ? kShortestReplyLimit : batch_tokens;
  for (const Row& row : data.held_out()) {
    prompts.emplace_back(row.prompt().begin(), row.prompt().end());
    longest = std::max(longest, std::ssize(row.tokens) - std::ssize(row.prompt()));
  }
  settings.max_new_tokens = std::min(settings.max_new_tokens, longest);
  std::erase_if(prompts, [&](const auto& prompt) { return prompt.empty() || std::ssize(prompt) + 2 > batch_tokens; });
}

TokenLists Questions::answer(const Target& target, int64_t most_tokens, const Progress& progress) const {
  ReplySettings limited = settings;
  limited.max_new_tokens = std::min(settings.max_new_tokens, most_tokens / kFewestReplies);
  TokenLists replies(std::min(std::ssize(prompts), most_tokens / limited.max_new_tokens));
  if (replies.empty()) return replies;
  std::vector<Prompt> keyed;
  for (const auto& prompt : std::span(prompts).first(replies.size())) keyed.push_back({prompt, hash_tokens(prompt)});
  int64_t done = 0;
  generate_replies(target, keyed, limited, [&](int64_t index, Reply reply) {
    replies[index] = std::move(reply.tokens);
    progress("Answering the held-out prompts", ++done, std::ssize(replies));
  });
  return replies;
}

std::vector<Row> Questions::join(const TokenLists& replies, int64_t batch_tokens) const {
  std::vector<Row> rows;
  for (size_t i = 0; i < std::min(prompts.size(), replies.size()); ++i) {
    Row row{.tokens = prompts[i], .trained = std::vector<uint8_t>(prompts[i].size())};
    row.tokens.insert(row.tokens.end(), replies[i].begin(), replies[i].end());
    row.tokens.resize(std::min(std::ssize(row.tokens), batch_tokens));
    row.trained.resize(row.tokens.size(), 1);
    if (row.has_anchor()) rows.push_back(std::move(row));
  }
  return rows;
}

std::string Questions::fingerprint() const {
  uint64_t sum = 0;
  for (const auto& prompt : prompts) sum = mix(sum, hash_tokens(prompt));
  return concat(std::hex, sum);
}

std::vector<Row> training_sample(const Dataset& data) {
  std::vector<Row> rows = data.sample(kSampledRows);
  for (Row& row : rows) {
    const size_t length = std::min(row.tokens.size(), row.prompt().size() + kSampledReplyTokens);
    row.tokens.resize(length);
    row.trained.resize(length);
  }
  return rows;
}

double agreement(const Target& target, const std::vector<Row>& rows, const std::vector<int64_t>& taps) {
  const ops::Backend& backend = *target.backend();
  double trained = 0;
  double agreed = 0;
  for (const Row& row : rows) {
    PackedRows packed;
    packed.append(row);
    const BatchTables tables = make_tables(packed, {}, 1, 0, backend.device());
    const TargetOutput output = target.forward(tables.tokens, tables.packing, {.taps = taps, .final_hidden = true});
    require_signal(output.taps, taps, row);
    const int64_t start = std::ssize(row.prompt());
    const Tensor best =
        ops::head_argmax(backend, output.final_hidden.slice(0, start - 1), target.vocabulary().head, kHeadRows).cpu();
    for (int64_t token = start; token < std::ssize(row.tokens); ++token) {
      trained += row.trained[token];
      agreed += row.trained[token] && best.const_data_ptr<int32_t>()[token - start] == row.tokens[token] ? 1 : 0;
    }
  }
  return agreed / std::max(trained, 1.0);
}

}  // namespace blockdraft
