#include "ops/rowwise/embedding_gradient.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/_index_put_impl.h>

#include "base/arithmetic.h"
#include "kernels/rowwise/embedding_gradient.h"
#include "ops/vectors.h"

namespace blockdraft::ops {
namespace {

// Atomic additions would leave the order open. index_add_ uses none on the CPU, and index_put_ none on a GPU.
void embedding_gradient_reference(const Tensor& ids, const Tensor& weights, const Tensor& rows, Tensor& table) {
  const Tensor terms = (weights.unsqueeze(2) * rows.unsqueeze(1)).masked_fill_(ids.lt(0).unsqueeze(2), 0).flatten(0, 1);
  const Tensor indices = ids.clamp_min(0).flatten().to(at::kLong);
  if (ids.is_cpu()) {
    table.index_add_(0, indices, terms);
  } else {
    at::_index_put_impl_(table, c10::List<std::optional<Tensor>>{indices}, terms, /*accumulate=*/true, /*unsafe=*/true);
  }
}

}  // namespace

void embedding_gradient(const Backend& backend, const Tensor& ids, const Tensor& weights, const Tensor& rows,
                        Gradient& table) {
  TORCH_CHECK(ids.dim() == 2 && weights.sizes() == ids.sizes() &&
              rows.sizes() == at::IntArrayRef({ids.size(0), table.sum.size(1)}));
  if (!table.begin_contribution()) table.sum.zero_();
  if (!backend.fuses("embedding_gradient", in_dense_vectors(rows, table.sum))) {
    return embedding_gradient_reference(ids, weights, rows, table.sum);
  }
  const auto [sorted, order] = ids.flatten().sort(/*stable=*/true, /*dim=*/0, /*descending=*/false);
  const Tensor partials = rows.new_empty({ceil_div(ids.numel(), kernels::kIdsPerTile), rows.size(1)});
  launch(backend, kernels::EmbeddingGradient{.ids = dense(sorted),
                                             .order = dense(order),
                                             .weights = dense(weights),
                                             .rows = dense(rows),
                                             .table = dense(table.sum),
                                             .partials = dense(partials),
                                             .count = static_cast<int>(ids.numel()),
                                             .ids_per_row = static_cast<int>(ids.size(1)),
                                             .width = static_cast<int>(rows.size(1))});
}

}  // namespace blockdraft::ops
