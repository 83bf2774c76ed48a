// Stands in for src/kernels/common/ptx.cuh, which documents each function.
#pragma once

#include "kernels/common/launch.cuh"

namespace blockdraft::kernels {

void mma_bf16(float (&sum)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1);
void mma_tf32(float (&sum)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1);
inline uint32_t to_tf32(float value) {
  return std::isnan(value) ? 0x7fffe000 : (__float_as_uint(value) + 0x1000) & ~0x1fffU;
}

void load_matrices(uint32_t (&out)[4], const void* row);
void load_matrices_transposed(uint32_t (&out)[4], const void* row);

inline void copy_async(void* shared, const void* global, bool valid = true) {
  emulator::start_copy(shared, valid ? global : nullptr, 16);
}

inline uint64_t cache_policy(bool /*evict_first*/) { return 0; }
inline void copy_once_async(void* shared, const void* global, bool valid = true) { copy_async(shared, global, valid); }

inline void copy_word_async(void* shared, const void* global, bool valid = true) {
  emulator::start_copy(shared, valid ? global : nullptr, 4);
}

using emulator::commit_copies;

template <int Pending = 0>
void wait_for_copies() {
  emulator::finish_copies(Pending);
}

inline void sync_barrier(int id, int threads) { emulator::sync_block(id, threads); }
inline void arrive_at_barrier(int id, int threads) { emulator::arrive(id, threads); }

inline uint2 widen_signed_bytes(uint32_t bytes) {
  const auto widened = [&](int i) -> uint32_t { return static_cast<uint16_t>(static_cast<int8_t>(bytes >> 8 * i)); };
  return {widened(0) | widened(1) << 16, widened(2) | widened(3) << 16};
}

inline float fast_exp2(float x) { return std::exp2(x); }
inline float fast_reciprocal(float x) { return 1 / x; }

}  // namespace blockdraft::kernels
