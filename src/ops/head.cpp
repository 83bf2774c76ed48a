#include "ops/head.h"

#include <numeric>

#include <ATen/ops/empty.h>
#include <ATen/ops/softmax.h>
#include <ATen/ops/zeros.h>
#include <ATen/ops/zeros_like.h>

#include "base/arithmetic.h"

namespace blockdraft::ops {
namespace {

constexpr int64_t kCachedLogits = 1 << 18;  // as many as stay in a CPU's cache in fp32

/// [rows, 1] int64. Goes by tiles, because on the CPU amax is vectorised and argmax is not.
Tensor argmax_twin(const Tensor& logits) {
  const int64_t tile = std::gcd(logits.size(1), 256);
  const Tensor tiles = logits.unflatten(1, {-1, tile});
  const Tensor best_tile = tiles.amax(2).argmax(1, /*keepdim=*/true);
  return tiles.gather(1, best_tile.unsqueeze(2).expand({-1, 1, tile})).argmax(2).add_(best_tile, tile);
}

/// Writes `loss` and `best`, and overwrites `logits` with their gradient. No label is negative.
void cross_entropy_twin(const Tensor& logits, const Tensor& labels, const Tensor& loss, const Tensor& best) {
  const int64_t step = logits.is_cpu() ? ceil_div(kCachedLogits, logits.size(1)) : logits.size(0);
  for (int64_t row = 0; row < logits.size(0); row += step) {
    const auto part = [&](const Tensor& all) { return all.slice(0, row, row + step); };
    const Tensor wide = part(logits).to(at::kFloat);
    const Tensor label = part(labels).to(at::kLong).unsqueeze(1);
    const Tensor top = argmax_twin(wide);
    const Tensor probabilities = at::softmax(wide, 1);
    // The label's own probability may underflow; the likeliest token's cannot.
    const Tensor log_sum_exp = wide.gather(1, top).sub_(probabilities.gather(1, top).log_());
    part(loss).copy_(log_sum_exp.sub_(wide.gather(1, label)).squeeze(1));
    part(best).copy_(top.squeeze(1));
    part(logits).copy_(probabilities.scatter_(1, label, probabilities.gather(1, label).sub_(1)));
  }
}

HeadLoss head_loss_twin(const Backend& backend, const Tensor& hidden, const Linear& head, const Tensor& labels,
                        int64_t chunk_rows) {
  HeadLoss result{at::zeros_like(labels, at::kFloat), at::zeros_like(labels), at::zeros_like(hidden)};
  const Tensor labelled = labels.ge(0).nonzero().squeeze(1);
  for (int64_t start = 0; start < labelled.size(0); start += chunk_rows) {
    const Tensor rows = labelled.slice(0, start, start + chunk_rows);
    const Tensor logits = linear(backend, hidden.index_select(0, rows), head);
    const Tensor loss = at::empty(rows.sizes(), result.loss.options());
    const Tensor best = at::empty(rows.sizes(), result.best.options());
    cross_entropy_twin(logits, labels.index_select(0, rows), loss, best);
    result.loss.index_copy_(0, rows, loss);
    result.best.index_copy_(0, rows, best);
    result.grad_hidden.index_copy_(0, rows, linear_backward(backend, logits, head));
  }
  return result;
}

}  // namespace

HeadLoss head_loss(const Backend& backend, const Tensor& hidden, const Linear& head, const Tensor& labels,
                   int64_t chunk_rows) {
  backend.fuses("head", false);
  return head_loss_twin(backend, hidden, head, labels, chunk_rows);
}

Tensor head_argmax(const Backend& backend, const Tensor& hidden, const Linear& head, int64_t chunk_rows) {
  backend.fuses("head", false);
  Tensor best = at::empty({hidden.size(0)}, hidden.options().dtype(at::kInt));
  for (int64_t start = 0; start < hidden.size(0); start += chunk_rows) {
    const Tensor logits = linear(backend, hidden.slice(0, start, start + chunk_rows), head);
    best.slice(0, start, start + chunk_rows).copy_(argmax_twin(logits).squeeze(1));
  }
  return best;
}

}  // namespace blockdraft::ops
