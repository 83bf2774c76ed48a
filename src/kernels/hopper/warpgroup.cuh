// Hopper's asynchronous MMA (wgmma), with the interface of WarpMma. The four warps of a warpgroup make each call
// together, and tiles must be aligned to 1024 bytes. tests/emulator/kernels/hopper/warpgroup.cuh stands in for this
// file.
#pragma once

#include "kernels/common/mma.cuh"

// An instruction names each register of its result.
#define BLOCKDRAFT_SUMS_4(i) \
  "+f"(sum.values[i][0]), "+f"(sum.values[i][1]), "+f"(sum.values[i][2]), "+f"(sum.values[i][3])
#define BLOCKDRAFT_SUMS_16(i) \
  BLOCKDRAFT_SUMS_4(i), BLOCKDRAFT_SUMS_4(i + 1), BLOCKDRAFT_SUMS_4(i + 2), BLOCKDRAFT_SUMS_4(i + 3)
#define BLOCKDRAFT_SUMS_32(i) BLOCKDRAFT_SUMS_16(i), BLOCKDRAFT_SUMS_16(i + 4)
#define BLOCKDRAFT_FIRST_24 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19,%20,%21,%22,%23"
#define BLOCKDRAFT_FIRST_32 BLOCKDRAFT_FIRST_24 ",%24,%25,%26,%27,%28,%29,%30,%31"
#define BLOCKDRAFT_SECOND_32                                         \
  "%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47," \
  "%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"

namespace blockdraft::kernels {

/// The shuffle tells the compiler that the value is the same in every lane.
__device__ inline int warpgroup_index() { return __shfl_sync(~0u, threadIdx.x / 128, 0); }

/// Makes a thread's writes to a tile visible to wgmma. Call it after them, and before the barrier that precedes the
/// MMA.
__device__ inline void publish_to_warpgroups() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

/// Each sets the number of registers of a warpgroup's threads.
template <int Registers>
__device__ void give_up_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Registers));
}

template <int Registers>
__device__ void take_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Registers));
}

class WarpgroupMma {
 public:
#if defined(__CUDA_ARCH_FEAT_SM90_ALL)
  static constexpr bool kAvailable = true;
#else
  static constexpr bool kAvailable = false;
#endif

  template <int N, int K>
  __device__ static void assign_transposed(Accumulator<N>& sum, const Operand<K>& a, const Tile<N, K>& b) {
    const uint64_t b_start = describe(b);
    begin();
#pragma unroll
    for (int k = 0; k < K; k += 16) step<false>(sum, a.squares[k / 16], b_start + offset<N>(0, k), k > 0);
    commit();
  }

  template <int M, int N, int K>
  __device__ static void assign_transposed(Accumulator<N>& sum, const Tile<M, K>& a, const Tile<N, K>& b) {
    multiply_tiles(sum, a, b, /*accumulate=*/false);
  }

  template <int M, int N, int K>
  __device__ static void add_transposed(Accumulator<N>& sum, const Tile<M, K>& a, const Tile<N, K>& b) {
    pin(sum);
    multiply_tiles(sum, a, b, /*accumulate=*/true);
  }

  template <int N, int K>
  __device__ static void add(Accumulator<N>& sum, const Operand<K>& a, const Tile<K, N>& b) {
    const uint64_t b_start = describe(b);
    pin(sum);
    begin();
#pragma unroll
    for (int k = 0; k < K; k += 16) {
      step<true>(sum, a.squares[k / 16], b_start + offset<K>(k, 0), true);
      if constexpr (N == 256) step<true, 16>(sum, a.squares[k / 16], b_start + offset<K>(k, 128), true);
    }
    commit();
  }

  template <int N, int Rows, class Corner>
  __device__ static void add_lower_transposed(Accumulator<N>& sum, const Operand<N>& a, const Tile<Rows, 64>& tile,
                                              Corner corner) {
    const uint64_t start = describe(tile);
    pin(sum);
    begin();
#pragma unroll
    for (int j = 0; j < N / 16; ++j) {
#pragma unroll
      for (int i = j; i < N / 16; ++i) {
        asm volatile(
            "wgmma.mma_async.sync.aligned.m64n16k16.f32.bf16.bf16 {%0,%1,%2,%3,%4,%5,%6,%7}, {%8,%9,%10,%11}, %12, 1, "
            "1, 1, 0;"
            : BLOCKDRAFT_SUMS_4(2 * i), BLOCKDRAFT_SUMS_4(2 * i + 1)
            : "r"(a.squares[j][0]), "r"(a.squares[j][1]), "r"(a.squares[j][2]), "r"(a.squares[j][3]),
              "l"(start + offset<Rows>(corner(i, j).x, corner(i, j).y)));
      }
    }
    commit();
  }

  template <int Pending, class... Sums>
  __device__ static void wait(Sums&... sums) {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
    (pin(sums), ...);
  }

 protected:
  __device__ static void begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
  __device__ static void commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

  /// Stops the compiler from moving a use of these registers across this point.
  template <int N>
  __device__ static void pin(Accumulator<N>& sum) {
#pragma unroll
    for (int i = 0; i < N / 8; ++i) asm volatile("" : BLOCKDRAFT_SUMS_4(i)::"memory");
  }

  /// A matrix descriptor: in units of 16 bytes, the address, the distance between panels and that between groups of
  /// eight rows; then the 128-byte swizzle.
  template <int Rows, int Columns>
  __device__ static uint64_t describe(const Tile<Rows, Columns>& tile) {
    const uint32_t low = (shared_address(&tile) & 0x3ffff) / 16 | offset<Rows>(0, 64) << 16;
    return low | uint64_t{offset<Rows>(8, 0)} << 32 | uint64_t{1} << 62;
  }

  template <int Rows>
  __device__ static constexpr uint32_t offset(int row, int column) {
    return (column / 64 * Rows + row) * 8 + column % 64 / 8;
  }

 private:
  template <int M, int N, int K>
  __device__ static void multiply_tiles(Accumulator<N>& sum, const Tile<M, K>& a, const Tile<N, K>& b,
                                        bool accumulate) {
    const uint64_t a_start = describe(a) + offset<M>(warpgroup_index() % 2 * 64, 0);
    const uint64_t b_start = describe(b);
    begin();
#pragma unroll
    for (int k = 0; k < K; k += 16)
      step(sum, a_start + offset<M>(0, k), b_start + offset<N>(0, k), accumulate || k > 0);
    commit();
  }

  /// One instruction, which covers 16 of the depth. `DepthInRows` says that b is [k, n], not [n, k].
  template <bool DepthInRows>
  __device__ static void step(Accumulator<64>& sum, const uint32_t (&a)[4], uint64_t b, bool accumulate) {
    asm volatile(
        "{.reg .pred p; setp.ne.b32 p, %37, 0; wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16 "
        "{" BLOCKDRAFT_FIRST_32 "}, {%32,%33,%34,%35}, %36, p, 1, 1, %38;}"
        : BLOCKDRAFT_SUMS_32(0)
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(int{accumulate}), "n"(int{DepthInRows}));
  }

  /// For 128 columns, from column 8 * First.
  template <bool DepthInRows, int First = 0, int N>
    requires(N >= 128)
  __device__ static void step(Accumulator<N>& sum, const uint32_t (&a)[4], uint64_t b, bool accumulate) {
    asm volatile(
        "{.reg .pred p; setp.ne.b32 p, %69, 0; wgmma.mma_async.sync.aligned.m64n128k16.f32.bf16.bf16 "
        "{" BLOCKDRAFT_FIRST_32 "," BLOCKDRAFT_SECOND_32 "}, {%64,%65,%66,%67}, %68, p, 1, 1, %70;}"
        : BLOCKDRAFT_SUMS_32(First), BLOCKDRAFT_SUMS_32(First + 8)
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(int{accumulate}), "n"(int{DepthInRows}));
  }

  __device__ static void step(Accumulator<48>& sum, uint64_t a, uint64_t b, bool accumulate) {
    asm volatile(
        "{.reg .pred p; setp.ne.b32 p, %26, 0; wgmma.mma_async.sync.aligned.m64n48k16.f32.bf16.bf16 "
        "{" BLOCKDRAFT_FIRST_24 "}, %24, %25, p, 1, 1, 0, 0;}"
        : BLOCKDRAFT_SUMS_16(0), BLOCKDRAFT_SUMS_4(4), BLOCKDRAFT_SUMS_4(5)
        : "l"(a), "l"(b), "r"(int{accumulate}));
  }

  __device__ static void step(Accumulator<64>& sum, uint64_t a, uint64_t b, bool accumulate) {
    asm volatile(
        "{.reg .pred p; setp.ne.b32 p, %34, 0; wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16 "
        "{" BLOCKDRAFT_FIRST_32 "}, %32, %33, p, 1, 1, 0, 0;}"
        : BLOCKDRAFT_SUMS_32(0)
        : "l"(a), "l"(b), "r"(int{accumulate}));
  }
};

}  // namespace blockdraft::kernels

// ragged_mma.cuh and wide_mma.cuh use the other two.
#undef BLOCKDRAFT_SUMS_32
#undef BLOCKDRAFT_FIRST_24
#undef BLOCKDRAFT_FIRST_32
#undef BLOCKDRAFT_SECOND_32
