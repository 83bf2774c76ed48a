#include "train/pipeline/faulty_rows.h"

#include <algorithm>

namespace blockdraft {
namespace {

void blank(MicroBatch& batch, int64_t row) {
  PackedRows& rows = batch.rows;
  std::fill(rows.tokens.begin() + rows.bounds[row], rows.tokens.begin() + rows.bounds[row + 1], 0);
  batch.unseen.clear();
  for (Branch& branch : batch.branches) {
    std::ranges::fill(branch.row.tokens, 0);
    branch.anchors.clear();
  }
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

}  // namespace blockdraft
