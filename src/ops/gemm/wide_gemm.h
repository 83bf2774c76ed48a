// When to take one of our own Hopper GEMMs, whose epilogue does the work of the kernel after it.
#pragma once

#include <cstdint>

namespace blockdraft::ops {

/// Tests and benchmarks ask for such a kernel at any size, or for none.
enum class Fuse { kIfFaster, kIfPossible, kNever };

/// For [rows, columns] sums, from operands whose rows have so many bytes.
bool wants_wide_gemm(Fuse fuse, int64_t rows, int64_t columns, int64_t row_bytes, int multiprocessors);

}  // namespace blockdraft::ops
