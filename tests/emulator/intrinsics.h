// CUDA's keywords and built-in functions, for a host compiler.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <numeric>
#include <type_traits>

#include <cuda_bf16.h>
#include <cuda_runtime.h>

#include "scheduler.h"

// NOLINTBEGIN(bugprone-reserved-identifier)
#undef __shared__
#undef __launch_bounds__
#undef __grid_constant__
#define __shared__ static thread_local
#define __launch_bounds__(...)
#define __grid_constant__
#define cudaMemsetAsync(pointer, value, bytes, stream) ((void)(stream), std::memset(pointer, value, bytes), cudaSuccess)

constexpr int warpSize = 32;

inline void __syncthreads() { blockdraft::emulator::sync_block(); }
inline int __syncthreads_count(bool flag) { return blockdraft::emulator::sync_block(0, 0, flag); }
inline int __syncthreads_or(bool flag) { return __syncthreads_count(flag) > 0; }
inline int __syncthreads_and(bool flag) { return __syncthreads_count(!flag) == 0; }
inline void __syncwarp(unsigned mask = ~0U) { blockdraft::emulator::converge(mask, nullptr, nullptr); }
inline void __threadfence() {}
inline void __threadfence_block() {}
inline void __trap() { blockdraft::emulator::expect(false, "trap"); }

namespace blockdraft::emulator {

template <class T>
T shuffle(unsigned mask, T value, int source) {
  struct Operands {
    T value, result;
    int source;
  } mine{value, value, source};
  converge(mask, &mine, [](const Lanes& lanes) {
    for (void* operands : lanes) {
      auto* reader = static_cast<Operands*>(operands);
      if (reader == nullptr) continue;
      if (const auto* writer = static_cast<Operands*>(lanes[reader->source])) {
        reader->result = writer->value;
      } else {
        std::memset(static_cast<void*>(&reader->result), 0xff, sizeof(T));  // undefined on a GPU
      }
    }
  });
  return mine.result;
}

template <class T, class Combine>
T reduce(unsigned mask, T value, Combine) {
  converge(mask, &value, [](const Lanes& lanes) {
    const T* total = nullptr;
    for (void* operands : lanes) {
      auto* next = static_cast<T*>(operands);
      if (next != nullptr && total != nullptr) *next = Combine{}(*total, *next);
      if (next != nullptr) total = next;
    }
    for (void* operands : lanes) {
      if (operands != nullptr) *static_cast<T*>(operands) = *total;
    }
  });
  return value;
}

template <class T>
T exchange(T* address, T value) {
  static_assert(std::is_integral_v<T>, "Floating-point atomics are not deterministic");
  std::swap(*address, value);
  return value;
}

}  // namespace blockdraft::emulator

template <class T>
T __shfl_sync(unsigned mask, T value, int source, int width = warpSize) {
  return blockdraft::emulator::shuffle(mask, value, (blockdraft::emulator::lane() & -width) | (source & (width - 1)));
}
template <class T>
T __shfl_xor_sync(unsigned mask, T value, int bits, int width = warpSize) {
  const int lane = blockdraft::emulator::lane();
  return blockdraft::emulator::shuffle(mask, value, (lane ^ bits) / width > lane / width ? lane : lane ^ bits);
}
template <class T>
T __shfl_up_sync(unsigned mask, T value, int delta, int width = warpSize) {
  const int lane = blockdraft::emulator::lane();
  return blockdraft::emulator::shuffle(mask, value, lane % width >= delta ? lane - delta : lane);
}
template <class T>
T __shfl_down_sync(unsigned mask, T value, int delta, int width = warpSize) {
  const int lane = blockdraft::emulator::lane();
  return blockdraft::emulator::shuffle(mask, value, lane % width + delta < width ? lane + delta : lane);
}

inline unsigned __ballot_sync(unsigned mask, bool flag) {
  return blockdraft::emulator::reduce(mask, unsigned{flag} << blockdraft::emulator::lane(), std::bit_or{});
}
inline bool __any_sync(unsigned mask, bool flag) { return __ballot_sync(mask, flag) != 0; }
inline bool __all_sync(unsigned mask, bool flag) { return __ballot_sync(mask, !flag) == 0; }
auto __reduce_add_sync(unsigned mask, std::integral auto value) {
  return blockdraft::emulator::reduce(mask, value, std::plus{});
}
auto __reduce_min_sync(unsigned mask, std::integral auto value) {
  return blockdraft::emulator::reduce(mask, value, [](auto a, auto b) { return std::min(a, b); });
}
auto __reduce_max_sync(unsigned mask, std::integral auto value) {
  return blockdraft::emulator::reduce(mask, value, [](auto a, auto b) { return std::max(a, b); });
}

// clang-format off
template <class T> T atomicExch(T* at, std::type_identity_t<T> x) { return blockdraft::emulator::exchange(at, x); }
template <class T> T atomicAdd(T* at, std::type_identity_t<T> x) { return atomicExch(at, *at + x); }
template <class T> T atomicMin(T* at, std::type_identity_t<T> x) { return atomicExch(at, std::min(*at, x)); }
template <class T> T atomicMax(T* at, std::type_identity_t<T> x) { return atomicExch(at, std::max(*at, x)); }
template <class T> T atomicOr(T* at, std::type_identity_t<T> x) { return atomicExch(at, *at | x); }
template <class T> T atomicInc(T* at, std::type_identity_t<T> limit) { return atomicExch(at, *at >= limit ? 0 : *at + 1); }

template <class T> T __ldg(const T* at) { return *at; }
template <class T> T __ldcg(const T* at) { return *at; }
template <class T> T __ldcs(const T* at) { return *at; }
template <class T> void __stcg(T* at, T value) { *at = value; }
template <class T> void __stcs(T* at, T value) { *at = value; }

template <class A, class B> std::common_type_t<A, B> min(A a, B b) { return b < a ? b : a; }
template <class A, class B> std::common_type_t<A, B> max(A a, B b) { return a < b ? b : a; }
// clang-format on

using std::isfinite;
using std::isinf;
using std::isnan;

// Macros, because glibc declares functions of these names.
#define __expf expf
#define __logf logf
#define __log2f log2f
#define __powf powf
#define __sinf sinf
#define __cosf cosf
#define __sincosf sincosf
#define __tanhf tanhf

inline float rsqrtf(float x) { return 1 / std::sqrt(x); }
inline float __frcp_rn(float x) { return 1 / x; }
inline float __fsqrt_rn(float x) { return std::sqrt(x); }
inline float __fdividef(float x, float y) { return x / y; }
inline float __fadd_rn(float x, float y) { return x + y; }
inline float __fmul_rn(float x, float y) { return x * y; }
inline int __float2int_rn(float x) { return static_cast<int>(std::lrint(x)); }
inline int __float_as_int(float x) { return std::bit_cast<int>(x); }
inline unsigned __float_as_uint(float x) { return std::bit_cast<unsigned>(x); }
inline float __int_as_float(int x) { return std::bit_cast<float>(x); }
inline float __uint_as_float(unsigned x) { return std::bit_cast<float>(x); }
inline int __popc(unsigned x) { return std::popcount(x); }
inline int __popcll(unsigned long long x) { return std::popcount(x); }
inline int __clz(unsigned x) { return std::countl_zero(x); }
inline int __ffs(int x) { return __builtin_ffs(x); }
inline int __ffsll(long long x) { return __builtin_ffsll(x); }
inline unsigned __umulhi(unsigned x, unsigned y) { return uint64_t{x} * y >> 32; }
// NOLINTEND(bugprone-reserved-identifier)
