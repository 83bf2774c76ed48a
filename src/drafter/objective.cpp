#include "drafter/objective.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/mul.h>
#include <ATen/ops/stack.h>

#include "ops/loss/logits.h"
#include "ops/gemm/gemm.h"

namespace blockdraft {
namespace {

constexpr double kDpaceFloor = 0.5;  // of a slot's chance of being right, so that early misses silence no later slot

/// A slot counts towards every prefix that it is part of. Slots with no label have a cross-entropy of 0.
Tensor dpace_weights(const Tensor& cross_entropy, const Tensor& labelled) {
  const Tensor reached = ((-cross_entropy).exp() * (1 - kDpaceFloor) + kDpaceFloor).cumprod(1);
  return (reached * labelled).flip(1).cumsum(1).flip(1);
}

/// A head that reads the token before a slot has none after a gap in the labels.
Tensor up_to_first_gap(const Tensor& labels) { return labels.where((labels >= 0).cumprod(1) > 0, -1); }

}  // namespace

/// Whole blocks. If there is less room than they have slots, the head takes those with a label, and some others.
class Objective::Piece {
 public:
  Piece(const BlockLabels& all, int64_t first, int64_t blocks)
      : answers{all.labels.slice(0, first, first + blocks), all.anchors.slice(0, first, first + blocks), all.room,
                all.teacher} {
    const int64_t slots = answers.labels.numel();
    const int64_t room = answers.room.labels == HeadCapacity::kCounted
                             ? std::max<int64_t>(answers.labels.ge(0).sum().item<int64_t>(), 1)
                             : answers.room.labels;
    if (room >= slots) return;
    const Tensor labelled = answers.labels.flatten() >= 0;
    const Tensor counts = labelled.cumsum(0);
    const Tensor each = at::arange(slots, counts.options());
    const Tensor places = (counts - 1).where(labelled, counts - each + (slots - 1));  // the others fill from the back
    taken_ = at::empty_like(each).scatter_(0, places, each).narrow(0, 0, room);
  }

  /// From a row for each slot to one for each that the head takes, and back, with zeros for the rest.
  Tensor take(const Tensor& rows) const { return taken_.defined() ? rows.index_select(0, taken_) : rows; }
  Tensor spread(const Tensor& rows) const {
    std::vector<int64_t> sizes = rows.sizes().vec();
    sizes[0] = answers.labels.numel();
    const Tensor all = taken_.defined() ? rows.new_zeros(sizes).index_copy_(0, taken_, rows) : rows;
    return all.unflatten(0, answers.labels.sizes());
  }

  const BlockLabels answers;
  Tensor weights;  // [blocks, drafts] fp32

 private:
  Tensor taken_;
};

Objective::Objective(const Drafter& drafter, const Loss& loss, int64_t head_rows)
    : drafter_(drafter),
      loss_(loss),
      by_logits_(loss.needs_teacher() || drafter.config().has_own_head()),
      head_(by_logits_ ? drafter.vocabulary().head
                       : ops::Head::for_training(drafter.backend(), drafter.vocabulary().head)),
      decay_((at::arange(drafter.config().drafts(), at::device(drafter.backend().device()).dtype(at::kInt)) *
              (loss.gamma > 0 ? -1 / loss.gamma : 0))
                 .exp()),
      piece_blocks_(drafter.config().blocks_in(head_rows)) {}

Tensor Objective::score(const Tensor& hidden, const BlockLabels& answers, const Tensor& totals, Gradients& head) const {
  BlockLabels usable = answers;
  if (drafter_.config().has_own_head()) usable.labels = up_to_first_gap(answers.labels);
  const int64_t blocks = answers.labels.size(0);
  const int64_t drafts = answers.labels.size(1);
  const Tensor grad_hidden = at::empty_like(hidden).unflatten(0, {blocks, -1});
  grad_hidden.slice(1, 0, -drafts).zero_();

  for (int64_t first = 0; first < blocks; first += piece_blocks_) {
    const auto part = [&](const Tensor& by_block) { return by_block.slice(0, first, first + piece_blocks_); };
    Piece piece(usable, first, piece_blocks_);
    const Tensor predicting = piece.take(drafter_.predicting_slots(part(hidden.view_as(grad_hidden)).flatten(0, 1)));
    const ops::HeadLoss judged =
        by_logits_ ? judge_by_logits(predicting, piece, head) : judge_by_labels(predicting, piece);

    const Tensor& labels = piece.answers.labels;
    const Tensor correct = (piece.spread(judged.best) == labels).to(at::kFloat);
    const Tensor labelled = (labels >= 0).to(at::kFloat);
    totals.add_(at::stack({piece.weights * piece.spread(judged.loss), piece.weights, correct, labelled}).sum({1, 2}));
    Tensor grad_predicting = part(grad_hidden).slice(1, -drafts);
    at::mul_out(grad_predicting, piece.spread(judged.grad_hidden), piece.weights.unsqueeze(2));
  }
  return grad_hidden.flatten(0, 1);
}

ops::HeadLoss Objective::judge_by_labels(const Tensor& predicting, Piece& piece) const {
  ops::HeadLoss judged =
      ops::head_loss(drafter_.backend(), predicting, head_, piece.take(piece.answers.labels.flatten()));
  weigh(piece, judged.loss);
  return judged;
}

ops::HeadLoss Objective::judge_by_logits(const Tensor& predicting, Piece& piece, Gradients& head) const {
  const ops::Backend& backend = drafter_.backend();
  const auto& [labels, anchors, room, teacher] = piece.answers;
  const Tensor previous = at::cat({anchors.unsqueeze(1), labels.slice(1, 0, -1)}, 1).clamp_min(0).to(at::kLong);
  const Slots slots{predicting, piece.take(previous.flatten()), piece.take(labels.flatten()),
                    ops::allocate_logits(predicting, head_.weight.size(0))};
  ops::gemm(backend, {.left = {predicting}, .right = {head_.weight}, .out = slots.logits});
  ops::TeacherLogits taught;
  if (teacher != nullptr) {
    taught = teacher->next(labels.size(0), std::min(room.positions, labels.numel()));
    taught.rows = piece.take(taught.rows);
  }

  ops::Distilled distilled;
  const LossFunction judge = [&] {
    distilled = ops::distil(backend, slots.logits, slots.labels, std::exchange(taught, {}), loss_.mix);
    weigh(piece, distilled.cross_entropy);
    return LossOutput{piece.take(piece.weights.view({-1, 1})), distilled.overlap};
  };
  const std::optional<AuxiliaryLoss> own = drafter_.variant().score(drafter_, slots, judge, head);
  const Tensor grad_hidden = at::empty_like(predicting);
  ops::gemm(backend, {.left = {slots.logits}, .right = {head_.weight.t()}, .out = grad_hidden});
  if (own) {
    distilled.loss.add_(own->loss);
    grad_hidden.add_(own->grad_hidden);
  }
  return {distilled.loss, distilled.best, grad_hidden};
}

void Objective::weigh(Piece& piece, const Tensor& cross_entropy) const {
  const Tensor labelled = (piece.answers.labels >= 0).to(at::kFloat);
  piece.weights = labelled * (loss_.dpace ? dpace_weights(piece.spread(cross_entropy), labelled) : decay_);
}

// A label belongs to its position, so a block's positions are either an earlier block's too, or past all of those.
HeadCapacity head_capacity(const BatchTables& tables, int64_t chunk_blocks, int64_t piece_blocks) {
  const auto anchors = tables.anchors.indices.accessor<int32_t, 1>();
  const auto labels = tables.labels.accessor<int32_t, 2>();
  HeadCapacity most{1, 1};
  HeadCapacity piece{0, 0};
  int64_t reached = -1;
  for (int64_t block = 0; block < labels.size(0); ++block) {
    if (block % chunk_blocks % piece_blocks == 0) piece = {0, 0};
    for (int64_t depth = 0; depth < labels.size(1); ++depth) {
      if (labels[block][depth] < 0) continue;
      ++piece.labels;
      piece.positions += anchors[block] + depth > reached ? 1 : 0;
      reached = std::max(reached, anchors[block] + depth);
    }
    most = {std::max(most.labels, piece.labels), std::max(most.positions, piece.positions)};
  }
  return most;
}

}  // namespace blockdraft
