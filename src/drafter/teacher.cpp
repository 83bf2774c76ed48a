#include "drafter/teacher.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>

#include "data/tables.h"
#include "ops/loss/logits.h"
#include "ops/gemm/gemm.h"

namespace blockdraft {

using at::Tensor;

Teacher::Teacher(const ops::Backend& backend, Tensor hidden, Tensor head, const Tensor& anchors, const Tensor& labels)
    : backend_(backend), hidden_(std::move(hidden)), head_(std::move(head)) {
  const int64_t tokens = hidden_.size(0);
  const int64_t drafts = labels.size(1);
  // The target predicts the token at anchor + k from the one before it. Slots with no label look past the end.
  const Tensor labelled = labels >= 0;
  const Tensor wanted = (anchors.unsqueeze(1) + at::arange(drafts, anchors.options().dtype(at::kLong)))
                            .masked_fill_(~labelled, tokens)
                            .flatten();
  const Tensor counts = wanted.new_zeros({tokens + 1}).index_fill_(0, wanted, 1).cumsum(0);
  ranks_ = counts.index_select(0, wanted).view_as(labels).mul_(labelled);
  positions_ = wanted.new_zeros({tokens + 1}).scatter_(0, ranks_.flatten(), wanted.clamp_max(tokens - 1));
  reached_ = wanted.new_zeros({});
  kept_ = head_.new_zeros({drafts, head_.size(0)});
}

// Row i of the logits has the rank reached_ + 1 - drafts + i.
ops::TeacherLogits Teacher::next(int64_t blocks, int64_t room) {
  const int64_t tokens = hidden_.size(0);
  const int64_t drafts = kept_.size(0);
  const Tensor ranks = ranks_.narrow(0, 0, blocks).flatten();
  ranks_ = ranks_.slice(0, blocks);
  const Tensor beyond = ranks - reached_;
  const Tensor made = beyond.max().clamp_min_(0);
  if (room == HeadCapacity::kCounted) room = std::max<int64_t>(made.item<int64_t>(), 1);

  const Tensor new_ranks = at::arange(1, std::min(room, tokens) + 1, ranks.options()).add_(reached_).clamp_max_(tokens);
  const Tensor hidden = hidden_.index_select(0, positions_.index_select(0, new_ranks));
  const Tensor logits = ops::allocate_logits(hidden, head_.size(0), /*extra_rows=*/drafts);
  logits.narrow(0, 0, drafts).copy_(kept_);
  ops::gemm(backend_, {.left = {hidden}, .right = {head_}, .out = logits.slice(0, drafts)});

  kept_ = logits.index_select(0, at::arange(drafts, ranks.options()).add_(made));  // fails if there was too little room
  reached_.add_(made);
  return {logits, (beyond + (drafts - 1)).clamp_min_(0).to(at::kInt)};
}

}  // namespace blockdraft
