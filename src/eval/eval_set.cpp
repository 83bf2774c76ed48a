#include "eval/eval_set.h"

#include <algorithm>

#include "eval/acceptance.h"

namespace blockdraft {

std::vector<Reply> write_replies(const ReplyGenerator& generate, const std::vector<Prompt>& prompts,
                                 const ReplySettings& settings, std::string_view task, const Progress& progress) {
  std::vector<Reply> replies(prompts.size());
  int64_t done = 0;
  const auto report = [&] { progress(task, done, std::ssize(prompts)); };
  const auto keep = [&](int64_t index, Reply reply) {
    replies[index] = std::move(reply);
    ++done;
  };
  if (!prompts.empty()) generate(prompts, settings, keep, {.on_step = report});
  return replies;
}

Row prompt_with_reply(Tokens prompt, Tokens reply) {
  Row row{.tokens = {prompt.begin(), prompt.end()}, .trained = std::vector<uint8_t>(prompt.size())};
  row.tokens.insert(row.tokens.end(), reply.begin(), reply.end());
  row.trained.resize(row.tokens.size(), 1);
  return row;
}

EvalSet::EvalSet(const std::vector<Row>& rows, int64_t batch_tokens) {
  std::vector<int64_t> lengths(rows.size());
  std::ranges::transform(rows, lengths.begin(),
                         [&](const Row& row) { return std::min(std::ssize(row.tokens), batch_tokens); });
  for (const auto& group : group_by_length(lengths, batch_tokens)) {
    PackedRows& batch = batches_.emplace_back();
    for (const int64_t row : group) batch.append(rows[row]);
    std::vector<ReplySpan>& replies = replies_.emplace_back();
    for (const int32_t anchor : batch.candidates) {  // every token of a reply but its last is one
      if (replies.empty() || replies.back().end != anchor + 1) {
        replies.push_back({.row_start = batch.bounds[batch.row_of(anchor)], .start = anchor});
      }
      replies.back().end = anchor + 2;
    }
  }
}

std::vector<ReplyRounds> EvalSet::replay(int64_t batch, const at::Tensor& accepted,
                                         std::span<const int32_t> left_out) const {
  const int32_t* counts = accepted.const_data_ptr<int32_t>();
  std::vector<ReplyRounds> replayed;
  for (const ReplySpan& reply : replies_[batch]) {
    const auto accepted_at = [&](int64_t anchor) { return counts[anchor - reply.start]; };
    if (std::ranges::count(left_out, reply.row_start) == 0) {
      replayed.push_back(
          {.reply_start = reply.start - reply.row_start, .rounds = replay_rounds(reply.start, reply.end, accepted_at)});
    }
    counts += reply.end - reply.start - 1;
  }
  return replayed;
}

Json EvalSet::describe_first_reply(int64_t batch, const std::vector<int32_t>& rounds) const {
  const ReplySpan& reply = replies_[batch].front();
  const auto first = batches_[batch].tokens.begin();
  return {{"prompt", std::vector(first + reply.row_start, first + reply.start)},
          {"reply", std::vector(first + reply.start, first + reply.end)},
          {"rounds", rounds}};
}

RoundCounts EvalSet::lookup_rounds(int64_t drafts) const {
  RoundCounts counts(drafts);
  for (int64_t batch = 0; batch < size(); ++batch) {
    for (const auto& [row_start, start, end] : replies_[batch]) {
      counts.add(blockdraft::lookup_rounds(tokens(batch, row_start, end), start - row_start, drafts + 1));
    }
  }
  return counts;
}

int64_t EvalSet::replies() const {
  int64_t count = 0;
  for (const auto& in_batch : replies_) count += std::ssize(in_batch);
  return count;
}

int64_t EvalSet::looping() const {
  int64_t count = 0;
  for (int64_t batch = 0; batch < size(); ++batch) {
    for (const ReplySpan& reply : replies_[batch]) count += loops(tokens(batch, reply.start, reply.end)) ? 1 : 0;
  }
  return count;
}

Tokens EvalSet::tokens(int64_t batch, int32_t start, int32_t end) const {
  return Tokens(batches_[batch].tokens).subspan(start, end - start);
}

}  // namespace blockdraft
