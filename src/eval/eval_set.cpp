#include "eval/eval_set.h"

#include <algorithm>
#include <numeric>

#include <ATen/ops/zeros.h>

#include "eval/acceptance.h"

namespace blockdraft {
namespace {

/// Consecutive trained tokens of one row, as indices into its batch.
struct Stretch {
  int32_t row_start;
  int32_t start;
  int32_t end;

  Tokens from(const PackedRows& batch, int64_t index) const { return Tokens(batch.tokens).subspan(index, end - index); }
};

std::vector<Stretch> replies_in(const PackedRows& batch) {
  std::vector<Stretch> replies;
  for (const int32_t anchor : batch.candidates) {
    if (replies.empty() || replies.back().end != anchor + 1) {
      replies.push_back({.row_start = batch.bounds[batch.row_of(anchor)], .start = anchor});
    }
    replies.back().end = anchor + 2;
  }
  return replies;
}

void pack_into(std::vector<PackedRows>& batches, const std::vector<Row>& rows, int64_t batch_tokens) {
  std::vector<int64_t> lengths(rows.size());
  std::ranges::transform(rows, lengths.begin(), [](const Row& row) { return std::ssize(row.tokens); });
  for (const auto& group : group_by_length(lengths, batch_tokens)) {
    PackedRows& batch = batches.emplace_back();
    for (const int64_t row : group) batch.append(rows[row]);
  }
}

RoundCounts counts_of(const at::Tensor& row) {
  const float* counts = row.const_data_ptr<float>();
  return {std::vector<int64_t>(counts, counts + row.numel())};
}

}  // namespace

int64_t RoundCounts::rounds() const { return std::reduce(by_length.begin(), by_length.end()); }

double RoundCounts::acceptance_length() const {
  const std::vector<double> shares = acceptance_by_position();
  return std::accumulate(shares.begin(), shares.end(), 1.0);
}

std::vector<double> RoundCounts::acceptance_by_position() const {
  std::vector<double> shares;
  for (int64_t length = 2; length < std::ssize(by_length); ++length) {
    const int64_t reached = std::reduce(by_length.begin() + length, by_length.end());
    shares.push_back(static_cast<double>(reached) / static_cast<double>(std::max<int64_t>(rounds(), 1)));
  }
  return shares;
}

Exam::Exam(const std::vector<Row>& held_out, const std::vector<Row>& seen, int64_t batch_tokens, int64_t block_size)
    : block_size_(block_size) {
  pack_into(batches_, held_out, batch_tokens);
  held_out_batches_ = std::ssize(batches_);
  pack_into(batches_, seen, batch_tokens);
}

Exam::Sheet Exam::blank_sheet() const { return {.counts = at::zeros({2, block_size_ + 1}, at::kFloat)}; }

void Exam::mark(int64_t batch, const at::Tensor& guesses, Sheet& sheet) const {
  const PackedRows& rows = batches_[batch];
  float* counts = sheet.counts[batch < held_out_batches_ ? 0 : 1].data_ptr<float>();
  const auto draft = [&](int64_t anchor) {
    const int64_t block = std::ranges::lower_bound(rows.candidates, anchor) - rows.candidates.begin();
    return Tokens(guesses.const_data_ptr<int32_t>() + block * (block_size_ - 1), block_size_ - 1);
  };
  for (const Stretch& reply : replies_in(rows)) {
    const auto accepted = [&](int64_t anchor) { return common_prefix(draft(anchor), reply.from(rows, anchor + 1)); };
    const std::vector<int32_t> rounds = replay_rounds(reply.start, reply.end, accepted);
    for (const int32_t length : rounds) ++counts[length];
    if (!sheet.sample.is_null()) continue;
    const auto tokens = rows.tokens.begin();
    sheet.sample = {{"prompt", std::vector(tokens + reply.row_start, tokens + reply.start)},
                    {"reply", std::vector(tokens + reply.start, tokens + reply.end)},
                    {"rounds", rounds}};
  }
}

ExamResult Exam::result(const Sheet& sheet) {
  return {counts_of(sheet.counts[0]), counts_of(sheet.counts[1]), sheet.sample};
}

double Exam::lookup_acceptance_length() const {
  RoundCounts counts{std::vector<int64_t>(block_size_ + 1)};
  for (const PackedRows& batch : std::span(batches_).first(held_out_batches_)) {
    for (const Stretch& reply : replies_in(batch)) {
      const Tokens text = reply.from(batch, reply.row_start);
      const std::vector<int32_t> rounds = lookup_rounds(text, reply.start - reply.row_start, block_size_);
      for (const int32_t length : rounds) ++counts.by_length[length];
    }
  }
  return counts.acceptance_length();
}

double Exam::looping_share() const {
  double replies = 0;
  double looping = 0;
  for (const PackedRows& batch : std::span(batches_).first(held_out_batches_)) {
    for (const Stretch& reply : replies_in(batch)) {
      replies += 1;
      looping += loops(reply.from(batch, reply.start)) ? 1 : 0;
    }
  }
  return looping / std::max(replies, 1.0);
}

}  // namespace blockdraft
