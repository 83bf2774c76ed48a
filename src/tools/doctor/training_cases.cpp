#include <ATen/Functions.h>

#include "kernels/loss/terms.h"
#include "ops/loss/distillation.h"
#include "ops/loss/head.h"
#include "ops/optim/muon.h"
#include "ops/optim/orthogonalise.h"
#include "ops/rowwise/adamw.h"
#include "ops/rowwise/embedding_gradient.h"
#include "ops/variants/block_convolution.h"
#include "ops/variants/selector.h"
#include "tools/doctor/op_cases.h"

namespace blockdraft::doctor {
namespace {

using ops::Backend;

constexpr int64_t kVocabulary = 1008;

Outputs head(const Backend& backend, OpInputs& draw) {
  const Tensor hidden = draw.whole({9, 32}, 1);
  const ops::Linear layer{draw.whole({kVocabulary, 32}, 1)};
  const ops::HeadLoss result = ops::head_loss(backend, hidden, layer, draw.indices({9}, kVocabulary), 16);
  return {result.loss, result.grad_hidden, result.best, result.candidates.tokens,
          ops::head_argmax(backend, hidden, layer, 4)};
}

Outputs fp8_head(const Backend& backend, OpInputs& draw) {
  const Tensor hidden = draw.normal({64, 128}, 0.15);
  const ops::Head head = ops::Head::for_training(backend, {draw.normal({kVocabulary, 128})});
  const ops::HeadLoss result = ops::head_loss(backend, hidden, head, draw.indices({64}, kVocabulary));
  return {result.loss, result.grad_hidden};
}

/// With so many samples every term is picked, in whatever order they are laid out.
Outputs sampled_head(const Backend& backend, OpInputs& draw) {
  ops::Head head = ops::Linear{draw.whole({64, 32}, 1)};
  head.samples = kernels::kMaxTerms;
  const ops::HeadLoss result = ops::head_loss(backend, draw.whole({9, 32}, 1).div(16), head, draw.indices({9}, 64));
  return {result.loss, result.grad_hidden, ops::head_backward(backend, draw.whole({9, 64}, 2), head)};
}

Outputs head_gemm(const Backend& backend, OpInputs& draw) {
  ops::Head head = ops::Linear{draw.whole({64, 32}, 1)};
  head.samples = kernels::kMaxTerms;
  const ops::HeadLoss result = ops::head_loss(backend, draw.whole({140, 32}, 1).div(16), head, draw.indices({140}, 64),
                                              16, {}, ops::Fuse::kIfPossible);
  return {result.loss, result.grad_hidden, result.best, result.candidates.tokens};
}

Outputs fp8_head_gemm(const Backend& backend, OpInputs& draw) {
  const Tensor hidden = draw.normal({140, 128}, 0.15);
  const ops::Head head = ops::Head::for_training(backend, {draw.normal({kVocabulary, 128})}, kernels::kMaxTerms);
  return {ops::head_loss(backend, hidden, head, draw.indices({140}, kVocabulary), 0, {}, ops::Fuse::kIfPossible).loss};
}

Outputs candidates(const Backend& backend, OpInputs& draw) {
  const ops::CandidateLogits found = ops::top_candidates(backend, draw.normal({7, kVocabulary}), 16);
  return {found.tokens, found.logits};
}

Outputs distillation(const Backend& backend, OpInputs& draw) {
  const Tensor logits = draw.normal({7, kVocabulary});
  const ops::TeacherLogits teacher{draw.normal({5, kVocabulary}, 2), draw.indices({7}, 5)};
  const ops::Distilled result =
      ops::distil(backend, logits, draw.indices({7}, kVocabulary), teacher, {0.25, 0.5, 0.75, 1});
  return {result.loss, result.cross_entropy, result.overlap, result.best, logits};
}

Outputs block_convolution(const Backend& backend, OpInputs& draw) {
  const Tensor x = draw.normal({3 * 16, 512});
  const ops::Convolution convolution{draw.normal({2, 512}), draw.normal({3 * 16, 2, 32}), 16};
  ops::Gradient base = draw.gradient({2, 512});
  const Tensor out = ops::block_convolution(backend, x, convolution);
  const Tensor grad = ops::block_convolution_backward(backend, draw.normal(x.sizes()), x, convolution, base);
  return {out, grad, base.sum, convolution.deltas};
}

Outputs selector_loss(const Backend& backend, OpInputs& draw) {
  const Tensor head = draw.normal({64, 128}, 0.1);
  const ops::Selector selector{draw.normal({64, 256}), draw.normal({64, 256}, 0.06), draw.normal({256, 128}, 0.1)};
  const Tensor labels = draw.indices({19}, 64);
  const ops::SelectorRows rows{.hidden = draw.normal({19, 128}),
                               .previous = draw.indices({19}, 64),
                               .labels = labels,
                               .weights = draw.floats({19, 1}).sigmoid(),
                               .candidates = ops::top_candidates(backend, draw.normal({19, 64}), 16, labels)};
  ops::Gradient predecessors = draw.gradient({64, 256});
  ops::Gradient successors = draw.gradient({64, 256});
  ops::Gradient projection = draw.gradient({256, 128});
  const ops::SelectorLoss result =
      ops::selector_loss(backend, selector, head, rows, {predecessors, successors, projection});
  return {result.loss, result.grad_hidden, predecessors.sum, successors.sum, projection.sum};
}

Outputs selector_draft(const Backend& backend, OpInputs& draw) {
  const ops::Selector selector{draw.whole({64, 256}, 1), draw.whole({64, 256}, 1).div(16), draw.whole({256, 16}, 1)};
  const Tensor hidden = draw.whole({2 * 7, 16}, 1);
  const Tensor logits = draw.normal({2, 7, 64});
  ops::selector_draft(backend, selector, hidden, draw.indices({2}, 64), 16, logits);
  return {logits};
}

Outputs embedding_gradient(const Backend& backend, OpInputs& draw) {
  const Tensor ids = draw.indices({150, 4}, 40);
  const Tensor weights = draw.floats(ids.sizes());
  ops::Gradient table = draw.gradient({40, 256});
  ops::embedding_gradient(backend, ids, weights, draw.floats({150, 256}), table);
  return {table.sum};
}

Outputs adamw(const Backend& backend, OpInputs& draw) {
  const Tensor gradient = draw.floats({4099});
  const ops::AdamWState state{draw.floats({4099}), draw.floats({4099}), draw.floats({4099}).exp()};
  const Tensor weights = draw.normal({4099});
  const Tensor squared_norm = gradient.new_zeros({});
  ops::add_squared_norm(backend, gradient, squared_norm);
  ops::adamw_step(backend, {.learning_rate = 1, .beta2 = 0.5, .weight_decay = 0.2}, gradient,
                  gradient.new_full({}, 0.5), gradient.new_full({}, 3), state, weights);
  return {squared_norm, state.master, state.mean, state.variance, weights};
}

Outputs muon(const Backend& backend, OpInputs& draw) {
  const Tensor gradient = draw.floats({4104});
  const Tensor mean = draw.floats({4104});
  const Tensor master = draw.floats({4104});
  const Tensor weights = draw.normal({4104});
  const Tensor scale = gradient.new_full({}, 0.5);
  ops::muon_momentum(backend, 0.9, gradient, scale, mean);
  ops::muon_step(backend, {.learning_rate = 1, .weight_decay = 0.2}, gradient, scale, master, weights);
  return {gradient, mean, master, weights};
}

Outputs orthogonalise(const Backend& backend, OpInputs& draw) {
  Outputs matrices{draw.floats({72, 328}), draw.floats({72, 328})};
  const Tensor scratch = at::empty({2 * ops::orthogonalise_scratch_elements(72, 328)},
                                   backend.tensor_options().dtype(ops::orthogonalise_dtype(backend)));
  ops::orthogonalise(backend, matrices, 1, scratch);
  return matrices;
}

}  // namespace

std::vector<OpCase> training_cases() {
  return {{"head", head},
          {"FP8 head", fp8_head, OpCase::kFp8},
          {"sampled head", sampled_head},
          {"head GEMM", head_gemm},
          {"FP8 head GEMM", fp8_head_gemm, OpCase::kFp8},
          {"candidates", candidates},
          {"distillation", distillation},
          {"block_convolution", block_convolution},
          {"selector_loss", selector_loss},
          {"selector_draft", selector_draft},
          {"embedding_gradient", embedding_gradient},
          {"adamw", adamw},
          {"muon", muon},
          {"orthogonalise", orthogonalise}};
}

}  // namespace blockdraft::doctor
