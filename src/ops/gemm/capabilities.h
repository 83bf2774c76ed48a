// What GEMMs do differently on each generation of GPU. A capability is 90 for sm_90, and 0 for the CPU.
#pragma once

namespace blockdraft::ops {

/// Whether block-scaled FP8 weights stay in FP8. On major 10 the kernel's `mma.sync` compiles to conversions and
/// 16-bit instructions, which are slower than widening the weights once.
constexpr bool keeps_fp8_blocks(int capability) { return capability >= 89 && capability / 10 != 10; }

}  // namespace blockdraft::ops
