// The gradient of a table whose rows were looked up by id.
#pragma once

#include "ops/backend.h"
#include "ops/gradient.h"

namespace blockdraft::ops {

/// Contributes weights[r][i] * rows[r] to row ids[r][i] of the table's gradient, summed in a fixed order. ids are
/// [n, k] int32, and negative ones are skipped. weights [n, k] and rows [n, width] are fp32.
void embedding_gradient(const Backend& backend, const Tensor& ids, const Tensor& weights, const Tensor& rows,
                        Gradient& table);

}  // namespace blockdraft::ops
