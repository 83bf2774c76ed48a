#include "ops/loss/candidates.h"

#include <ATen/TensorOperators.h>

#include "ops/decode/sampling.h"
#include "ops/loss/logits.h"

namespace blockdraft::ops {
namespace {

/// The reference. It also serves the shapes that the kernel does not take, since `likeliest` has a kernel for those.
CandidateLogits from_likeliest(const Backend& backend, const Tensor& logits, int64_t count, const Tensor& labels) {
  const Tensor tokens = likeliest(backend, logits, count).tokens;
  const auto their_logits = [&] { return logits.gather(1, tokens.to(at::kLong)).to(at::kFloat); };
  if (!labels.defined()) return {tokens, their_logits()};
  const Tensor label = labels.clamp_min(0).unsqueeze(1);
  const Tensor last = tokens.narrow(1, count - 1, 1);
  last.copy_(last.where((tokens == label).any(1, /*keepdim=*/true), label));
  const Tensor unlabelled = labels.lt(0).unsqueeze(1);
  return {tokens.masked_fill(unlabelled, -1), their_logits().masked_fill_(unlabelled, 0)};
}

}  // namespace

CandidateLogits top_candidates(const Backend& backend, const Tensor& logits, int64_t count, const Tensor& labels) {
  TORCH_CHECK(logits.dim() == 2 && count > 0 && count <= logits.size(1));
  TORCH_CHECK(!labels.defined() || (labels.dim() == 1 && labels.size(0) == logits.size(0)));
  const bool aligned = logits.stride(1) == 1 && logits.stride(0) % 8 == 0 && logits.storage_offset() % 8 == 0;
  if (!aligned || count > kernels::kMaxFusedCandidates || !backend.fuses("candidates")) {
    return from_likeliest(backend, logits, count, labels);
  }
  CandidateLogits candidates = allocate_candidates(logits, count);
  launch(backend, kernels::TopCandidates{
                      .logits = kernel_logits(logits), .labels = dense(labels), .out = kernel_candidates(candidates)});
  return candidates;
}

CandidateLogits allocate_candidates(const Tensor& logits, int64_t count) {
  if (count == 0) return {};
  return {logits.new_empty({logits.size(0), count}, at::kInt), logits.new_empty({logits.size(0), count}, at::kFloat)};
}

kernels::Candidates kernel_candidates(const CandidateLogits& candidates) {
  return {.tokens = dense(candidates.tokens),
          .logits = dense(candidates.logits),
          .count = candidates.tokens.defined() ? static_cast<int>(candidates.tokens.size(1)) : 0};
}

}  // namespace blockdraft::ops
