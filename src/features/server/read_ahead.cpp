#include "features/server/read_ahead.h"

namespace blockdraft {

void ReadAhead::start(UpcomingRows upcoming, int64_t micro_batches, int64_t batch_tokens) {
  const std::scoped_lock lock(mutex_);
  upcoming_ = std::move(upcoming);
  most_micro_batches_ = micro_batches;
  most_tokens_ = micro_batches * batch_tokens;
  request_more();
}

Tensor ReadAhead::take(Tokens row) { return take(row, /*may_go_on=*/false); }

Tensor ReadAhead::take_start(Tokens start) { return take(start, /*may_go_on=*/true); }

Tensor ReadAhead::take(Tokens tokens, bool may_go_on) {
  const std::shared_ptr<Pending> row = find(tokens, may_go_on);
  if (!row) {
    if (std::ranges::count(tokens, 0) == std::ssize(tokens)) return {};
    return receive_row(client_, client_.request(tokens), tokens, layout_).states;
  }
  {
    const std::scoped_lock lock(row->receiving);
    if (!row->states.defined()) row->states = receive_row(client_, row->request.value(), row->tokens, layout_).states;
  }
  if (row->tokens.size() == tokens.size()) {
    const std::scoped_lock lock(mutex_);
    if (--rows_left_.at(row->micro_batch) == 0) rows_left_.erase(row->micro_batch);
    --requested_rows_;
    requested_tokens_ -= std::ssize(row->tokens);
    request_more();
  }
  return row->states.narrow(0, 0, std::ssize(tokens));
}

/// A row that equals `tokens` leaves the list. The target is causal, so any row that begins with them has their states.
std::shared_ptr<ReadAhead::Pending> ReadAhead::find(Tokens tokens, bool may_go_on) {
  const std::scoped_lock lock(mutex_);
  const auto whole =
      std::ranges::find_if(pending_, [&](const auto& row) { return std::ranges::equal(row->tokens, tokens); });
  if (whole != pending_.end()) {
    std::shared_ptr<Pending> row = *whole;
    pending_.erase(whole);
    request(*row);
    return row;
  }
  if (!may_go_on) return nullptr;
  const auto longer = std::ranges::find_if(
      pending_, [&](const auto& row) { return common_prefix(row->tokens, tokens) == std::ssize(tokens); });
  if (longer == pending_.end()) return nullptr;
  request(**longer);
  return *longer;
}

void ReadAhead::request(Pending& row) {
  if (row.request) return;
  row.request = client_.request(row.tokens);
  ++requested_rows_;
  requested_tokens_ += std::ssize(row.tokens);
}

void ReadAhead::request_more() {
  list_more();
  for (const std::shared_ptr<Pending>& row : pending_) {
    if (requested_tokens_ >= most_tokens_ && requested_rows_ > servers_) return;
    request(*row);
  }
}

void ReadAhead::list_more() {
  while (upcoming_ && std::ssize(rows_left_) < most_micro_batches_) {
    std::optional<TokenLists> rows = upcoming_();
    if (!rows) {
      upcoming_ = nullptr;
      return;
    }
    ++listed_;
    for (std::vector<int32_t>& tokens : *rows) {
      pending_.push_back(std::make_shared<Pending>(std::move(tokens), listed_));
      ++rows_left_[listed_];
    }
  }
}

}  // namespace blockdraft
