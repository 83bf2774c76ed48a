// What kernels and their callers share. Each kernel is a plain struct of pointers and sizes, and an overload of
// `run(const Arguments&, Stream)` that enqueues it.
#pragma once

#include <cstdint>

// NOLINTBEGIN(bugprone-reserved-identifier): CUDA's names, declared so that callers need no CUDA headers
struct __nv_bfloat16;
struct __nv_fp8_e4m3;
struct CUstream_st;
// NOLINTEND(bugprone-reserved-identifier)

namespace blockdraft::kernels {

using Bf16 = __nv_bfloat16;
using Fp8 = __nv_fp8_e4m3;
using Stream = CUstream_st*;

constexpr unsigned kAllLanes = 0xffffffffU;  // of a warp
constexpr float kLog2E = 1.44269504F;

/// True where the tests' emulator is linked in place of CUDA, and kernels take host memory.
bool emulated();

}  // namespace blockdraft::kernels
