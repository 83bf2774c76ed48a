#include "drafter/teacher.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>

#include "data/tables.h"
#include "ops/loss/logits.h"

namespace blockdraft {

using at::Tensor;

Teacher::Teacher(const ops::Backend& backend, Tensor hidden, ops::Head head, const Tensor& anchors,
                 const Tensor& labels, LogitCap cap)
    : backend_(backend), hidden_(std::move(hidden)), head_(std::move(head)), cap_(cap) {
  const int64_t tokens = hidden_.size(0);
  const int64_t drafts = labels.size(1);
  // Label k of a block, from 0, is the token at anchor + k + 1, which the target predicts at position anchor + k.
  // Slots with no label are sent to the spare position `tokens`.
  const Tensor labelled = labels >= 0;
  const Tensor wanted = (anchors.unsqueeze(1) + at::arange(drafts, anchors.options().dtype(at::kLong)))
                            .masked_fill_(~labelled, tokens)
                            .flatten();
  const Tensor counts = wanted.new_zeros({tokens + 1}).index_fill_(0, wanted, 1).cumsum(0);
  ranks_ = counts.index_select(0, wanted).view_as(labels).mul_(labelled);
  positions_ = wanted.new_zeros({tokens + 1}).scatter_(0, ranks_.flatten(), wanted.clamp_max(tokens - 1));
  last_rank_ = wanted.new_zeros({});
  cached_ = hidden_.new_zeros({drafts, head_.format.rows});
}

// The logits are the cached rows followed by the new ones, so row i has the rank last_rank_ + 1 - drafts + i.
ops::TeacherLogits Teacher::next(int64_t blocks, int64_t capacity) {
  const int64_t tokens = hidden_.size(0);
  const int64_t drafts = cached_.size(0);
  const Tensor ranks = ranks_.narrow(0, 0, blocks).flatten();
  ranks_ = ranks_.slice(0, blocks);
  const Tensor beyond = ranks - last_rank_;
  const Tensor new_rows = beyond.max().clamp_min_(0);
  if (capacity == HeadCapacity::kCounted) capacity = std::max<int64_t>(new_rows.item<int64_t>(), 1);

  const Tensor new_ranks =
      at::arange(1, std::min(capacity, tokens) + 1, ranks.options()).add_(last_rank_).clamp_max_(tokens);
  const Tensor hidden = hidden_.index_select(0, positions_.index_select(0, new_ranks));
  const Tensor logits = ops::allocate_logits(hidden, head_.format.rows, /*extra_rows=*/drafts);
  logits.narrow(0, 0, drafts).copy_(cached_);
  ops::head_logits(backend_, hidden, head_, logits.slice(0, drafts));
  cap_.apply(logits.slice(0, drafts));

  // If the capacity was too small, this index is out of range and fails.
  cached_ = logits.index_select(0, at::arange(drafts, ranks.options()).add_(new_rows));
  last_rank_.add_(new_rows);
  return {logits, (beyond + (drafts - 1)).clamp_min_(0).to(at::kInt)};
}

}  // namespace blockdraft
