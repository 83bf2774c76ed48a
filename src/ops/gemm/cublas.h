// GEMMs through cuBLASLt, tuned for each shape.
#pragma once

#include "ops/gemm/batched_gemm.h"
#include "ops/gemm/gemm.h"

namespace blockdraft::ops {

/// Runs the fastest of cuBLASLt's deterministic algorithms. It keeps no state: the handle is the thread's, and the
/// workspace is allocated like any temporary, so it belongs to the calling stream or to the graph being captured.
/// `alternative`, if given, computes the same GEMM with another kernel, and runs unless the library proves faster.
/// Returns false, having written nothing, if there is neither an algorithm nor an alternative.
[[nodiscard]] bool cublas_gemm(const Backend& backend, const Gemm& problem,
                               const std::function<void()>& alternative = {});

/// Runs the library's first choice. Returns false if it has none.
[[nodiscard]] bool cublas_batched_gemm(const Backend& backend, const BatchedGemm& problem);

}  // namespace blockdraft::ops
