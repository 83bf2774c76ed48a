#include "train/pipeline/faulty_rows.h"

#include <algorithm>
#include <ranges>

namespace blockdraft {
namespace {

void blank(MicroBatch& batch, int64_t row) {
  PackedRows& rows = batch.rows;
  std::fill(rows.tokens.begin() + rows.bounds[row], rows.tokens.begin() + rows.bounds[row + 1], 0);
  batch.unseen.clear();
  std::erase_if(batch.anchors, [&](int32_t anchor) { return rows.row_of(anchor) == row; });
}

MicroBatch with_only(MicroBatch batch, int64_t kept) {
  for (int64_t row = 0; row < batch.rows.rows(); ++row) {
    if (row != kept) blank(batch, row);
  }
  return batch;
}

}  // namespace

std::vector<int64_t> blank_faulty_rows(MicroBatch& batch, const FiniteTokens& finite_tokens) {
  const auto is_spoilt = [&](const std::vector<bool>& finite, int64_t row) {
    const auto end = finite.begin() + batch.rows.bounds[row + 1];
    return std::find(finite.begin() + batch.rows.bounds[row], end, false) != end;
  };
  std::vector<int64_t> faulty;
  std::vector<bool> finite = finite_tokens(batch);
  for (int64_t row = 0; row < batch.rows.rows(); ++row) {
    if (!is_spoilt(finite, row) || !is_spoilt(finite_tokens(with_only(batch, row)), row)) continue;
    faulty.push_back(row);
    blank(batch, row);
    finite = finite_tokens(batch);
  }
  return faulty;
}

FaultyTurns blank_faulty_turns(MicroBatch& tree, const std::vector<bool>& finite) {
  const auto is_spoilt = [&](int64_t first, int64_t count) {
    return std::find(finite.begin() + first, finite.begin() + first + count, false) != finite.begin() + first + count;
  };
  FaultyTurns faulty;
  const auto leave_out = [&](int64_t turn, PackedRows& row, std::vector<int32_t>& anchors, int64_t from) {
    faulty.turns.push_back(turn);
    faulty.tokens += std::ssize(row.tokens) - from;
    std::fill(row.tokens.begin() + from, row.tokens.end(), 0);
    anchors.clear();
  };
  std::optional<int64_t> needed;  // of the trunk, by the branches that stay
  int64_t turn = 0;
  for (Branch& branch : tree.branches | std::views::reverse) {
    if (is_spoilt(0, branch.fork) || is_spoilt(branch.place, std::ssize(branch.own_tokens()))) {
      leave_out(turn, branch.row, branch.anchors, branch.fork);
    } else {
      needed = branch.fork;
    }
    ++turn;
  }
  if (!is_spoilt(0, std::ssize(tree.rows.tokens))) return faulty;
  leave_out(turn, tree.rows, tree.anchors, needed.value_or(0));
  if (!needed) faulty.tokens += std::ssize(std::exchange(tree.unseen, {}));
  return faulty;
}

}  // namespace blockdraft
