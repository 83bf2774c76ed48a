#include "ops/loss/head.h"

#include <numeric>

#include <ATen/ops/empty_like.h>
#include <ATen/ops/mm.h>
#include <ATen/ops/softmax.h>

#include "kernels/loss/head_gemm.h"
#include "ops/gemm/gemm.h"
#include "ops/loss/logits.h"
#include "ops/loss/terms.h"
#include "ops/vectors.h"

namespace blockdraft::ops {
namespace {

constexpr int64_t kQuantisedAtOnce = 1 << 24;

/// [rows, 1] int64. Goes by tiles, because on the CPU amax is vectorised and argmax is not.
Tensor argmax_reference(const Tensor& logits) {
  const int64_t tile = std::gcd(logits.size(1), 256);
  const Tensor tiles = logits.unflatten(1, {-1, tile});
  const Tensor best_tile = tiles.amax(2).argmax(1, /*keepdim=*/true);
  return tiles.gather(1, best_tile.unsqueeze(2).expand({-1, 1, tile})).argmax(2).add_(best_tile, tile);
}

/// Writes `loss` and `best`, and overwrites `logits` with their gradient. No label is negative.
void cross_entropy_reference(const Tensor& logits, const Tensor& labels, const Tensor& loss, const Tensor& best) {
  const int64_t step = reference_rows(logits);
  for (int64_t row = 0; row < logits.size(0); row += step) {
    const auto part = [&](const Tensor& all) { return all.slice(0, row, row + step); };
    const Tensor floats = part(logits).to(at::kFloat);
    const Tensor label = part(labels).to(at::kLong).unsqueeze(1);
    const Tensor top = argmax_reference(floats);
    const Tensor probabilities = at::softmax(floats, 1);
    // The label's own probability may underflow; the likeliest token's cannot.
    const Tensor log_sum_exp = floats.gather(1, top).sub_(probabilities.gather(1, top).log_());
    part(loss).copy_(log_sum_exp.sub_(floats.gather(1, label)).squeeze(1));
    part(best).copy_(top.squeeze(1));
    part(logits).copy_(probabilities.scatter_(1, label, probabilities.gather(1, label).sub_(1)));
  }
}

/// The gradient of hidden states from that of their logits. In FP8 the label's term is added outside the GEMM, as in
/// the kernel.
Tensor project_back_reference(const Backend& backend, const Tensor& grad_logits, const Head& head,
                              const Tensor& labels) {
  if (head.samples > 0) return head_backward(backend, grad_logits, head);
  if (!head.in_fp8()) return at::mm(grad_logits, head.weight);
  const Tensor label = labels.to(at::kLong).unsqueeze(1);
  const Tensor right =
      head.weight.index_select(0, labels).to(at::kFloat).sub_(head.centre).mul_(grad_logits.gather(1, label));
  gemm(backend, {.left = quantise(backend, grad_logits.scatter_(1, label, 0)),
                 .right = head.columns,
                 .out = right,
                 .accumulate = true});
  return right.to(grad_logits.scalar_type());
}

HeadLoss head_loss_reference(const Backend& backend, const Tensor& logits, const Head& head, const Tensor& labels,
                             int64_t candidates) {
  const Tensor some_labels = labels.clamp_min(0);
  HeadLoss out{at::empty_like(labels, at::kFloat), at::empty_like(labels)};
  if (candidates > 0) out.candidates = top_candidates(backend, logits, candidates, labels);
  cross_entropy_reference(logits, some_labels, out.loss, out.best);
  out.grad_hidden = project_back_reference(backend, logits, head, some_labels);
  const Tensor unlabelled = labels.lt(0);
  return {out.loss.masked_fill_(unlabelled, 0), out.best.masked_fill_(unlabelled, 0),
          out.grad_hidden.masked_fill_(unlabelled.unsqueeze(1), 0), out.candidates};
}

Operand forward_weight(const Head& head) { return head.in_fp8() ? head.rows : Operand{head.weight}; }

Operand forward_input(const Backend& backend, const Tensor& hidden, const Head& head) {
  return head.in_fp8() ? quantise(backend, hidden) : Operand{hidden};
}

int row_bytes_of(const Operand& operand) {
  return static_cast<int>(operand.values.size(1) * operand.values.element_size());
}

bool takes_head_gemm(const Backend& backend, const Tensor& hidden, const Head& head, Fuse fuse) {
  const int64_t vocabulary = head.format.rows;
  const bool possible = backend.may_use_hopper() && head.samples > 0 && hidden.numel() > 0 &&
                        hidden.scalar_type() == at::kBFloat16 && head.weight.dtype() == hidden.dtype() &&
                        in_dense_vectors(hidden, head.weight) && vocabulary % 8 == 0 &&
                        vocabulary <= kernels::kMaxSummarisedVocabulary;
  return possible &&
         wants_wide_gemm(fuse, hidden.size(0), vocabulary, row_bytes_of(forward_weight(head)),
                         backend.info().multiprocessors) &&
         backend.fuses("head_gemm");
}

/// As head_logits. Returns [rows, tiles, 2] fp32, which holds a TileSummary for each row and tile.
Tensor summarised_logits(const Backend& backend, const Tensor& hidden, const Head& head, const Tensor& logits) {
  const Operand x = forward_input(backend, hidden, head);
  const Operand weight = forward_weight(head);
  TORCH_CHECK(hidden.size(1) == head.format.columns && in_vectors(logits) &&
              logits.sizes() == at::IntArrayRef({hidden.size(0), head.format.rows}));
  Tensor summaries =
      logits.new_empty({logits.size(0), ceil_div(logits.size(1), kernels::kWideTileColumns), 2}, at::kFloat);
  launch(backend, kernels::HeadGemm{.hidden = x.values.data_ptr(),
                                    .weight = weight.values.data_ptr(),
                                    .hidden_scales = dense(x.scales),
                                    .weight_scales = dense(weight.scales),
                                    .logits = kernel_logits(logits),
                                    .summaries = static_cast<kernels::TileSummary*>(summaries.data_ptr()),
                                    .row_bytes = row_bytes_of(weight),
                                    .multiprocessors = backend.info().multiprocessors});
  return summaries;
}

/// Both of these write `out.loss`, `out.best` and the candidates, and return the gradient of the hidden states.
/// `summaries` are optional.
Tensor sampled_cross_entropy(const Backend& backend, const Tensor& logits, const Tensor& summaries, const Head& head,
                             const Tensor& labels, const kernels::Candidates& candidates, const HeadLoss& out) {
  const Terms terms = allocate_terms(logits, head.samples);
  const kernels::SampledCrossEntropy loss{.logits = kernel_logits(logits),
                                          .labels = dense(labels),
                                          .loss = dense(out.loss),
                                          .best = dense(out.best),
                                          .candidates = candidates,
                                          .terms = kernel_terms(terms)};
  if (summaries.defined()) {
    launch(backend, kernels::SummarisedCrossEntropy{loss, static_cast<kernels::TileSummary*>(summaries.data_ptr())});
  } else {
    launch(backend, loss);
  }
  return sum_terms(backend, terms, head.weight);
}

Tensor exact_cross_entropy(const Backend& backend, const Tensor& logits, const Head& head, const Tensor& labels,
                           const kernels::Candidates& candidates, const HeadLoss& out) {
  Tensor grad_hidden = logits.new_empty({logits.size(0), head.format.columns});
  const Tensor odds = head.in_fp8() ? logits.new_empty(logits.sizes(), at::kFloat8_e4m3fn) : Tensor();
  const Tensor scale = out.loss.new_empty(out.loss.sizes());
  const Tensor miss = out.loss.new_empty(out.loss.sizes());
  launch(backend, kernels::CrossEntropy{.logits = kernel_logits(logits),
                                        .labels = dense(labels),
                                        .quantised = dense(odds),
                                        .scale = dense(scale),
                                        .miss = dense(miss),
                                        .loss = dense(out.loss),
                                        .best = dense(out.best),
                                        .candidates = candidates});
  gemm(backend, head.in_fp8() ? Gemm{.left = {odds, scale, Scaling::kRows}, .right = head.columns, .out = grad_hidden}
                              : Gemm{.left = {logits}, .right = {head.weight.t()}, .out = grad_hidden});
  launch(backend, kernels::HiddenGradient{.wrong_sum = dense(grad_hidden),
                                          .weight = dense(head.weight),
                                          .centre = dense(head.centre),
                                          .labels = dense(labels),
                                          .scale = dense(head.in_fp8() ? Tensor() : scale),
                                          .miss = dense(miss),
                                          .out = dense(grad_hidden),
                                          .rows = grad_hidden.size(0),
                                          .width = grad_hidden.size(1)});
  return grad_hidden;
}

HeadLoss head_loss_fused(const Backend& backend, const Tensor& logits, const Tensor& summaries, const Head& head,
                         const Tensor& labels, int64_t candidates) {
  HeadLoss out{at::empty_like(labels, at::kFloat), at::empty_like(labels)};
  const bool in_kernel = candidates <= kernels::kMaxFusedCandidates;
  out.candidates =
      in_kernel ? allocate_candidates(logits, candidates) : top_candidates(backend, logits, candidates, labels);
  const kernels::Candidates wanted = kernel_candidates(in_kernel ? out.candidates : CandidateLogits{});
  out.grad_hidden = head.samples > 0 ? sampled_cross_entropy(backend, logits, summaries, head, labels, wanted, out)
                                     : exact_cross_entropy(backend, logits, head, labels, wanted, out);
  return out;
}

/// Quantises weight - centre a slice along `dim` at a time, since a whole copy would leave gigabytes in the allocator's
/// cache. `quantise_part` turns each slice into rows of the result.
Operand quantise_centred(const Head& head, int64_t dim, const std::function<Operand(const Tensor&)>& quantise_part) {
  const int64_t rows = dim == 0 ? head.format.rows : head.format.columns;
  const int64_t width = dim == 0 ? head.format.columns : head.format.rows;
  const int64_t step = round_up(ceil_div(kQuantisedAtOnce, width), 8);
  Operand whole{head.weight.new_empty({rows, width}, at::kFloat8_e4m3fn), head.weight.new_empty({rows}, at::kFloat),
                Scaling::kRows};
  for (int64_t start = 0; start < rows; start += step) {
    const auto slice = [&](const Tensor& all, int64_t along) { return all.slice(along, start, start + step); };
    const Operand part = quantise_part(slice(head.weight, dim).sub(slice(head.centre.expand_as(head.weight), dim)));
    slice(whole.values, 0).copy_(part.values);
    slice(whole.scales, 0).copy_(part.scales);
  }
  return whole;
}

}  // namespace

Head::Head(const Linear& layer) : weight(layer.weight), format(layer.format) {
  TORCH_CHECK(!layer.bias.defined() && !layer.format.quantised());
}

Head Head::for_training(const Backend& backend, const Linear& layer, int64_t samples) {
  Head head(layer);
  head.samples = samples;
  if (backend.precision() != Precision::kFp8 || !fits_fp8(head.format.rows, head.format.columns)) return head;
  head.centre = head.weight.mean(0);
  head.rows = quantise_centred(head, 0, [&](const Tensor& part) { return quantise(backend, part); });
  if (samples > 0) return head;
  head.columns = quantise_centred(head, 1, [&](const Tensor& part) { return quantise_transposed(backend, part); });
  return head;
}

void head_logits(const Backend& backend, const Tensor& hidden, const Head& head, const Tensor& logits) {
  gemm(backend,
       {.left = forward_input(backend, hidden, head), .right = forward_weight(head), .out = logits, .fast_sums = true});
}

Tensor head_backward(const Backend& backend, const Tensor& grad_logits, const Head& head) {
  if (head.samples > 0) return sum_terms(backend, sample_terms(backend, grad_logits, head.samples), head.weight);
  Tensor grad_hidden = grad_logits.new_empty({grad_logits.size(0), head.format.columns});
  gemm(backend, {.left = {grad_logits}, .right = {head.weight.t()}, .out = grad_hidden});
  return grad_hidden;
}

HeadLoss head_loss(const Backend& backend, const Tensor& hidden, const Head& head, const Tensor& labels,
                   int64_t candidates, const Tensor& scratch, Fuse fuse) {
  TORCH_CHECK(labels.dim() == 1 && labels.size(0) == hidden.size(0));
  TORCH_CHECK(candidates >= 0 && candidates <= head.format.rows);
  const Tensor logits = scratch.defined() ? scratch : allocate_logits(hidden, head.format.rows);
  Tensor summaries;
  if (takes_head_gemm(backend, hidden, head, fuse)) {
    summaries = summarised_logits(backend, hidden, head, logits);
  } else {
    head_logits(backend, hidden, head, logits);
  }
  const bool supported = in_dense_vectors(head.weight);
  // Scripts that read `summary.json` know the loss with candidates as "distillation", so it is recorded as that too.
  if (candidates > 0) backend.fuses("distillation", supported);
  return backend.fuses("head", supported)
             ? head_loss_fused(backend, logits, summaries, head, labels.contiguous(), candidates)
             : head_loss_reference(backend, logits, head, labels, candidates);
}

Tensor head_argmax(const Backend& backend, const Tensor& hidden, const Head& head, int64_t chunk_rows) {
  TORCH_CHECK(chunk_rows > 0);
  const bool fuses = backend.fuses("head");
  Tensor best = hidden.new_empty({hidden.size(0)}, at::kInt);
  for (int64_t start = 0; start < hidden.size(0); start += chunk_rows) {
    const auto part = [&](const Tensor& all) { return all.slice(0, start, start + chunk_rows); };
    const Tensor logits = allocate_logits(part(hidden), head.format.rows);
    head_logits(backend, part(hidden), head, logits);
    if (fuses) {
      launch(backend, kernels::Likeliest{.logits = kernel_logits(logits), .best = dense(part(best))});
    } else {
      part(best).copy_(argmax_reference(logits).squeeze(1));
    }
  }
  return best;
}

}  // namespace blockdraft::ops
