#include "ops/loss/distillation.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/minimum.h>

#include "ops/loss/logits.h"

namespace blockdraft::ops {
namespace {

void distil_reference(const Tensor& logits, const TeacherLogits& taught, const Tensor& labels, const LossMix& mix,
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

Distilled distil(const Backend& backend, const Tensor& logits, const Tensor& labels, const TeacherLogits& teacher,
                 const LossMix& mix) {
  const TeacherLogits taught =
      teacher.logits.defined() ? teacher : TeacherLogits{logits, at::arange(labels.size(0), labels.options())};
  TORCH_CHECK(labels.dim() == 1 && labels.size(0) == logits.size(0) && labels.sizes() == taught.rows.sizes());
  TORCH_CHECK(taught.logits.size(1) == logits.size(1));
  const auto floats = [&] { return at::empty_like(labels, at::kFloat); };
  Distilled out{floats(), floats(), floats(), at::empty_like(labels)};
  if (!backend.fuses("distillation")) {
    distil_reference(logits, taught, labels, mix, out);
    return out;
  }
  launch(backend, kernels::Distillation{.student = kernel_logits(logits),
                                        .teacher = kernel_logits(taught.logits),
                                        .teacher_rows = dense(taught.rows),
                                        .labels = dense(labels),
                                        .mix = mix,
                                        .loss = dense(out.loss),
                                        .cross_entropy = dense(out.cross_entropy),
                                        .overlap = dense(out.overlap),
                                        .best = dense(out.best)});
  return out;
}

}  // namespace blockdraft::ops
