// What GEMMs do differently on each generation of GPU. A capability is 90 for sm_90, and 0 for the CPU.
#pragma once

namespace blockdraft::ops {

/// Whether block-scaled FP8 weights stay in FP8. On major 10 the kernel's `mma.sync` compiles to conversions and
/// 16-bit instructions, which are slower than widening the weights once.
constexpr bool keeps_fp8_blocks(int capability) { return capability >= 89 && capability / 10 != 10; }

/// Whether torch's row-scaled FP8 kernel may be called. That for sm_89 clears its workspace on the default stream, so
/// on any other stream, or in a graph, it can hang or give wrong products.
constexpr bool may_use_torch_row_scales(int capability) { return capability >= 90; }

/// Whether a GPU after Hopper has as much shared memory.
constexpr bool has_ample_shared_memory(int capability) { return capability / 10 == 10; }

/// Whether cuBLASLt's clusters of several rows and columns are avoided. They have faulted only on Hopper.
constexpr bool flattens_clusters(int capability) { return capability == 90; }

}  // namespace blockdraft::ops
