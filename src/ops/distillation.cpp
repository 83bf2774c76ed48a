#include "ops/distillation.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/minimum.h>

#include "ops/logits.h"
#include "ops/product.h"

namespace blockdraft::ops {
namespace {

struct Taught {
  Tensor logits;
  Tensor rows;  // int32: for each student row, its row of `logits`
};

/// A graph cannot know how many positions are distinct, so on a GPU the product has room for the most there can be.
Taught teach(const Backend& backend, const Teacher& teacher, const Linear& head) {
  const int64_t tokens = teacher.hidden.size(0);
  const Tensor wanted = teacher.positions.clamp(0, tokens - 1).to(at::kLong);
  const Tensor used = wanted.new_zeros({tokens}).index_fill_(0, wanted, 1);
  const Tensor rows = used.cumsum(0).sub_(1).index_select(0, wanted);
  const int64_t room = backend.device().is_cpu() ? used.sum().item<int64_t>() : std::min(wanted.size(0), tokens);
  const Tensor distinct = wanted.new_zeros({room}).scatter_(0, rows, wanted);  // writers of one place agree
  return {logits_of(backend, teacher.hidden.index_select(0, distinct), head), rows.to(at::kInt)};
}

void distil_twin(const Tensor& logits, const Taught& taught, const Tensor& labels, const LossMix& mix,
                 const Distilled& out) {
  const Tensor labelled = labels.ge(0).unsqueeze(1);
  const Tensor label = labels.clamp_min(0).to(at::kLong).unsqueeze(1);
  const Tensor log_q = logits.log_softmax(1, at::kFloat);
  const Tensor log_p = taught.logits.log_softmax(1, at::kFloat).index_select(0, taught.rows);
  const Tensor q = log_q.exp();
  const Tensor p = log_p.exp();
  const Tensor overlap = at::minimum(p, q).sum(1, /*keepdim=*/true);
  const Tensor share = (overlap * -kernels::kLkSharpness).exp();
  const Tensor kl = share * mix.lk + mix.kl;
  const Tensor tv = (1 - share) * mix.lk + mix.tv;

  const Tensor cross_entropy = -log_q.gather(1, label);
  const Tensor loss = cross_entropy * mix.ce + kl * (p * (log_p - log_q)).sum(1, true) + tv * (1 - overlap);
  out.loss.copy_(loss.where(labelled, 0).squeeze(1));
  out.cross_entropy.copy_(cross_entropy.where(labelled, 0).squeeze(1));
  out.overlap.copy_(overlap.where(labelled, 0).squeeze(1));
  out.best.copy_((logits.argmax(1, true) * labelled).squeeze(1));

  const Tensor short_of = q * (q < p);
  const Tensor gradient = q * mix.ce + kl * (q - p) + tv * (q * short_of.sum(1, true) - short_of);
  logits.copy_(gradient.scatter_(1, label, gradient.gather(1, label) - mix.ce).where(labelled, 0));
}

}  // namespace

Distilled Distilled::empty_for(const Tensor& hidden) {
  const auto per_row = [&](at::ScalarType dtype) { return hidden.new_empty({hidden.size(0)}, dtype); };
  return {{per_row(at::kFloat), per_row(at::kInt), hidden.new_empty(hidden.sizes())},
          per_row(at::kFloat),
          per_row(at::kFloat)};
}

Distilled Distilled::slice(int64_t start, int64_t end) const {
  const auto part = [&](const Tensor& all) { return all.slice(0, start, end); };
  return {{part(loss), part(best), part(grad_hidden)}, part(cross_entropy), part(overlap)};
}

Tensor logits_of(const Backend& backend, const Tensor& hidden, const Linear& head) {
  Tensor logits = allocate_logits(hidden, head.weight.size(0));
  multiply(backend, {.left = {hidden}, .right = {head.weight}, .out = logits});
  return logits;
}

void distil_logits(const Backend& backend, const Tensor& logits, const Linear& head, const Tensor& labels,
                   const Teacher& teacher, const LossMix& mix, const Distilled& out) {
  const Taught taught = teacher.hidden.defined() ? teach(backend, teacher, head)
                                                 : Taught{logits, at::arange(labels.size(0), labels.options())};
  if (!backend.fuses("distillation")) return distil_twin(logits, taught, labels, mix, out);
  launch(backend, kernels::Distillation{.student = kernel_logits(logits),
                                        .teacher = kernel_logits(taught.logits),
                                        .teacher_rows = dense(taught.rows),
                                        .labels = dense(labels),
                                        .mix = mix,
                                        .loss = dense(out.loss),
                                        .cross_entropy = dense(out.cross_entropy),
                                        .overlap = dense(out.overlap),
                                        .best = dense(out.best)});
}

Distilled distil(const Backend& backend, const Tensor& hidden, const Linear& head, const Tensor& labels,
                 const Teacher& teacher, const LossMix& mix, int64_t chunk_rows) {
  TORCH_CHECK(labels.dim() == 1 && labels.size(0) == hidden.size(0) && labels.sizes() == teacher.positions.sizes());
  TORCH_CHECK(teacher.hidden.size(1) == hidden.size(1) && chunk_rows > 0);
  Distilled result = Distilled::empty_for(hidden);
  for (int64_t start = 0; start < hidden.size(0); start += chunk_rows) {
    const auto part = [&](const Tensor& all) { return all.slice(0, start, start + chunk_rows); };
    const Distilled out = result.slice(start, start + chunk_rows);
    const Tensor logits = logits_of(backend, part(hidden), head);
    distil_logits(backend, logits, head, part(labels).contiguous(), {teacher.hidden, part(teacher.positions)}, mix,
                  out);
    multiply(backend, {.left = {logits}, .right = {head.weight.t()}, .out = out.grad_hidden});
  }
  return result;
}

}  // namespace blockdraft::ops
