#include "drafter/objective.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/mul.h>
#include <ATen/ops/stack.h>

#include "drafter/labels.h"
#include "ops/loss/logits.h"

namespace blockdraft {
namespace {

/// D-PACE rescales a slot's probability of being right into [floor, 1], so that slots after a miss keep some weight.
constexpr double kDpaceFloor = 0.5;

/// A slot's weight is the sum, over the prefixes of its block that include it, of the probability that the whole prefix
/// is accepted. All are [blocks, drafts]. Slots with no label have a cross-entropy of 0.
Tensor dpace_weights(const Tensor& cross_entropy, const Tensor& labelled) {
  const Tensor reached = ((-cross_entropy).exp() * (1 - kDpaceFloor) + kDpaceFloor).cumprod(1);
  return (reached * labelled).flip(1).cumsum(1).flip(1);
}

bool needs_logits(const Loss& loss, const Variant& variant) { return loss.needs_teacher() || variant.reads_logits(); }

ops::HeadLoss with_auxiliary(ops::HeadLoss head_loss, const std::optional<AuxiliaryLoss>& auxiliary) {
  if (auxiliary) {
    head_loss.loss.add_(auxiliary->loss);
    head_loss.grad_hidden.add_(auxiliary->grad_hidden);
  }
  return head_loss;
}

}  // namespace

/// Consecutive blocks that go through the head together. If they have more slots than the head's capacity, the labelled
/// slots are gathered, and unlabelled ones pad them to that fixed number of rows.
class Objective::HeadChunk {
 public:
  HeadChunk(const BlockLabels& all, int64_t first, int64_t blocks)
      : block_labels{all.labels.slice(0, first, first + blocks), all.anchors.slice(0, first, first + blocks),
                     all.capacity, all.teacher} {
    const int64_t slots = block_labels.labels.numel();
    const int64_t capacity = block_labels.capacity.labels == HeadCapacity::kCounted
                                 ? std::max<int64_t>(block_labels.labels.ge(0).sum().item<int64_t>(), 1)
                                 : block_labels.capacity.labels;
    if (capacity >= slots) return;
    const Tensor labelled = block_labels.labels.flatten() >= 0;
    const Tensor counts = labelled.cumsum(0);
    const Tensor each = at::arange(slots, counts.options());
    // A partition that does not wait for the device: labelled slots fill from the front, and the others from the back.
    const Tensor places = (counts - 1).where(labelled, counts - each + (slots - 1));
    gathered_ = at::empty_like(each).scatter_(0, places, each).narrow(0, 0, capacity);
  }

  /// [blocks * drafts, ...] -> [gathered rows, ...]
  Tensor gather(const Tensor& rows) const { return gathered_.defined() ? rows.index_select(0, gathered_) : rows; }
  /// [gathered rows, ...] -> [blocks, drafts, ...], with zeros for the slots that were not gathered.
  Tensor scatter(const Tensor& rows) const {
    std::vector<int64_t> sizes = rows.sizes().vec();
    sizes[0] = block_labels.labels.numel();
    const Tensor all = gathered_.defined() ? rows.new_zeros(sizes).index_copy_(0, gathered_, rows) : rows;
    return all.unflatten(0, block_labels.labels.sizes());
  }

  // Of the gathered rows, as `HeadInputs` and `LossOutput` hold them.
  Tensor row_labels() const { return gather(block_labels.labels.flatten()); }
  Tensor row_weights() const { return gather(weights.view({-1, 1})); }
  Tensor previous_tokens() const {
    const Tensor shifted = at::cat({block_labels.anchors.unsqueeze(1), block_labels.labels.slice(1, 0, -1)}, 1);
    return gather(shifted.clamp_min_(0).flatten());
  }

  const BlockLabels block_labels;
  Tensor weights;  // [blocks, drafts] fp32

 private:
  Tensor gathered_;  // [capacity] int64 indices of slots; undefined if all are taken
};

Objective::Objective(const Drafter& drafter, const Loss& loss, int64_t head_rows)
    : drafter_(drafter),
      loss_(loss),
      needs_logits_(needs_logits(loss, drafter.variant())),
      head_(suits_fp8_head(loss, drafter.variant())
                ? ops::Head::for_training(drafter.backend(), drafter.vocabulary().head, loss.head_samples)
                : drafter.vocabulary().head),
      decay_((at::arange(drafter.config().drafts(), at::device(drafter.backend().device()).dtype(at::kInt)) *
              (loss.gamma > 0 ? -1 / loss.gamma : 0))
                 .exp()),
      head_blocks_(drafter.config().blocks_in(head_rows)) {
  require(!drafter.config().scales.changes_logits(),
          "The loss of a drafter with scaled or capped logits is not implemented. `train --init` makes a plain one.");
}

Tensor Objective::allocate_logits(int64_t blocks, const HeadCapacity& capacity) const {
  const int64_t slots = std::min(blocks, head_blocks_) * drafter_.config().drafts();
  const int64_t rows = capacity.labels == HeadCapacity::kCounted ? slots : std::min(slots, capacity.labels);
  return ops::allocate_logits(head_.weight.new_empty({rows, 0}), head_.weight.size(0));
}

Tensor Objective::forward_backward(const Tensor& hidden, const BlockLabels& block_labels, const Tensor& logits,
                                   const Tensor& totals, Gradients& head) const {
  BlockLabels usable = block_labels;
  // A variant's head reads the label before each slot.
  if (drafter_.config().has_own_head()) usable.labels = up_to_first_gap(block_labels.labels);
  const int64_t blocks = block_labels.labels.size(0);
  const int64_t drafts = block_labels.labels.size(1);
  const Tensor grad_hidden = at::empty_like(hidden).unflatten(0, {blocks, -1});
  grad_hidden.slice(1, 0, -drafts).zero_();

  for (int64_t first = 0; first < blocks; first += head_blocks_) {
    const auto part = [&](const Tensor& by_block) { return by_block.slice(0, first, first + head_blocks_); };
    HeadChunk chunk(usable, first, head_blocks_);
    const Tensor predicting = chunk.gather(drafter_.predicting_slots(part(hidden.view_as(grad_hidden)).flatten(0, 1)));
    const Tensor rows = logits.narrow(0, 0, predicting.size(0));
    const ops::HeadLoss head_loss =
        needs_logits_ ? loss_from_logits(predicting, rows, chunk, head) : fused_loss(predicting, rows, chunk, head);

    const Tensor& labels = chunk.block_labels.labels;
    const Tensor correct = (chunk.scatter(head_loss.best) == labels).to(at::kFloat);
    const Tensor labelled = (labels >= 0).to(at::kFloat);
    totals.add_(
        at::stack({chunk.weights * chunk.scatter(head_loss.loss), chunk.weights, correct, labelled}).sum({1, 2}));
    Tensor grad_predicting = part(grad_hidden).slice(1, -drafts);
    at::mul_out(grad_predicting, chunk.scatter(head_loss.grad_hidden), chunk.weights.unsqueeze(2));
  }
  return grad_hidden.flatten(0, 1);
}

ops::HeadLoss Objective::fused_loss(const Tensor& predicting, const Tensor& logits, HeadChunk& chunk,
                                    Gradients& head) const {
  const Variant& variant = drafter_.variant();
  const Tensor labels = chunk.row_labels().contiguous();
  ops::HeadLoss head_loss = ops::head_loss(drafter_.backend(), predicting, head_, labels, variant.candidates(), logits);
  set_weights(chunk, head_loss.loss);
  if (!drafter_.config().has_own_head()) return head_loss;
  const LossFunction computed = [&] {
    return LossOutput{.weights = chunk.row_weights(), .candidates = head_loss.candidates};
  };
  return with_auxiliary(head_loss, variant.head_forward_backward(
                                       drafter_, {predicting, chunk.previous_tokens(), labels}, computed, head));
}

ops::HeadLoss Objective::loss_from_logits(const Tensor& predicting, const Tensor& logits, HeadChunk& chunk,
                                          Gradients& head) const {
  const ops::Backend& backend = drafter_.backend();
  const auto& [labels, anchors, capacity, teacher] = chunk.block_labels;
  const HeadInputs inputs{predicting, chunk.previous_tokens(), chunk.row_labels(), logits};
  ops::head_logits(backend, predicting, head_, inputs.logits);
  ops::TeacherLogits teacher_logits;
  if (teacher != nullptr) {
    teacher_logits = teacher->next(labels.size(0), std::min(capacity.positions, labels.numel()));
    teacher_logits.rows = chunk.gather(teacher_logits.rows);
  }

  ops::Distilled distilled;
  const LossFunction compute_loss = [&] {
    const int64_t count = drafter_.variant().candidates();
    const ops::CandidateLogits candidates =
        count > 0 ? ops::top_candidates(backend, inputs.logits, count, inputs.labels) : ops::CandidateLogits{};
    distilled = ops::distil(backend, inputs.logits, inputs.labels, std::exchange(teacher_logits, {}), loss_.mix);
    set_weights(chunk, distilled.cross_entropy);
    return LossOutput{chunk.row_weights(), distilled.overlap, candidates};
  };
  const std::optional<AuxiliaryLoss> auxiliary =
      drafter_.variant().head_forward_backward(drafter_, inputs, compute_loss, head);
  return with_auxiliary({distilled.loss, distilled.best, ops::head_backward(backend, inputs.logits, head_)}, auxiliary);
}

void Objective::set_weights(HeadChunk& chunk, const Tensor& cross_entropy) const {
  const Tensor labelled = (chunk.block_labels.labels >= 0).to(at::kFloat);
  chunk.weights = labelled * (loss_.dpace ? dpace_weights(chunk.scatter(cross_entropy), labelled) : decay_);
}

bool suits_fp8_head(const Loss& loss, const Variant& variant) {
  return loss.head_samples > 0 || !needs_logits(loss, variant);
}

// Anchors ascend, and blocks that overlap agree on which positions have a label. So a labelled position is new to the
// teacher exactly if it lies beyond the furthest one so far.
HeadCapacity head_capacity(const BatchTables& tables, int64_t chunk_blocks, int64_t head_blocks) {
  const auto anchors = tables.anchors.indices.accessor<int32_t, 1>();
  const auto labels = tables.labels.accessor<int32_t, 2>();
  HeadCapacity most{1, 1};
  HeadCapacity chunk{0, 0};
  int64_t furthest = -1;
  for (int64_t block = 0; block < labels.size(0); ++block) {
    if (block % chunk_blocks % head_blocks == 0) chunk = {0, 0};
    for (int64_t depth = 0; depth < labels.size(1); ++depth) {
      if (labels[block][depth] < 0) continue;
      ++chunk.labels;
      chunk.positions += anchors[block] + depth > furthest ? 1 : 0;
      furthest = std::max(furthest, anchors[block] + depth);
    }
    most = {std::max(most.labels, chunk.labels), std::max(most.positions, chunk.positions)};
  }
  return most;
}

}  // namespace blockdraft
