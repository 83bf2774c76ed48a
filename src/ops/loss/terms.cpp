#include "ops/loss/terms.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/searchsorted.h>

#include "ops/loss/logits.h"
#include "ops/vectors.h"

namespace blockdraft::ops {
namespace {

void sample_terms_reference(const Tensor& factors, int64_t first_row, const Terms& out) {
  const int64_t count = out.tokens.size(1);
  const Tensor ends = factors.abs().cumsum(1, at::kFloat);
  const Tensor total = ends.slice(1, -1);
  const Tensor spacing = total / count;
  const Tensor rows = at::arange(first_row, first_row + factors.size(0), total.options().dtype(at::kLong)).unsqueeze(1);
  const Tensor shift = ((total.view(at::kInt) + rows) * int64_t{kernels::kGoldenStep} & int64_t{UINT32_MAX}) * 0x1p-32;
  const Tensor points = (at::arange(count, total.options()) + shift) * spacing;
  const Tensor tokens = at::searchsorted(ends, points).clamp_max_(factors.size(1) - 1);
  const Tensor picked = factors.gather(1, tokens).to(at::kFloat);
  out.tokens.copy_(tokens);
  out.factors.copy_(picked.abs().maximum(spacing).copysign(picked));
  out.factors.slice(1, 1).masked_fill_(tokens.slice(1, 1) == tokens.slice(1, 0, -1), 0);
}

}  // namespace

Terms sample_terms(const Backend& backend, const Tensor& factors, int64_t count) {
  Terms terms = allocate_terms(factors, count);
  if (backend.fuses("head", factors.stride(0) % 8 == 0)) {
    launch(backend, kernels::SampleTerms{.factors = strided(factors),
                                         .row_stride = factors.stride(0),
                                         .rows = factors.size(0),
                                         .vocabulary = static_cast<int>(factors.size(1)),
                                         .out = kernel_terms(terms)});
    return terms;
  }
  const int64_t step = reference_rows(factors);
  for (int64_t row = 0; row < factors.size(0); row += step) {
    const auto part = [&](const Tensor& all) { return all.slice(0, row, row + step); };
    sample_terms_reference(part(factors), row, {part(terms.tokens), part(terms.factors)});
  }
  return terms;
}

Tensor sum_terms(const Backend& backend, const Terms& terms, const Tensor& weight) {
  Tensor out = weight.new_empty({terms.tokens.size(0), weight.size(1)});
  if (backend.fuses("head", in_dense_vectors(weight))) {
    launch(backend, kernels::SumTerms{.terms = kernel_terms(terms),
                                      .weight = dense(weight),
                                      .out = dense(out),
                                      .rows = out.size(0),
                                      .width = out.size(1)});
    return out;
  }
  const Tensor sum = out.new_zeros(out.sizes(), at::kFloat);
  for (int64_t index = 0; index < terms.tokens.size(1); ++index) {
    sum.addcmul_(weight.index_select(0, terms.tokens.select(1, index)), terms.factors.narrow(1, index, 1));
  }
  return out.copy_(sum);
}

Terms allocate_terms(const Tensor& factors, int64_t count) {
  TORCH_CHECK(count > 0 && count <= kernels::kMaxTerms);
  return {factors.new_empty({factors.size(0), count}, at::kInt),
          factors.new_empty({factors.size(0), count}, at::kFloat)};
}

kernels::Terms kernel_terms(const Terms& terms) {
  return {
      .tokens = dense(terms.tokens), .factors = dense(terms.factors), .count = static_cast<int>(terms.tokens.size(1))};
}

}  // namespace blockdraft::ops
