// wgmma on the first N columns of a warpgroup's [64, 160] sums, for products whose width is known only on the device.
// tests/emulator/kernels/hopper/ragged_mma.cuh stands in for this file.
#pragma once

#include <type_traits>

#include "kernels/hopper/warpgroup.cuh"

// Every statement takes all the sums, so that the operands after them keep their numbers, and names those it needs.
#define BLOCKDRAFT_SUMS \
  BLOCKDRAFT_SUMS_16(0), BLOCKDRAFT_SUMS_16(4), BLOCKDRAFT_SUMS_16(8), BLOCKDRAFT_SUMS_16(12), BLOCKDRAFT_SUMS_16(16)
#define BLOCKDRAFT_COLUMNS_16 "%0,%1,%2,%3,%4,%5,%6,%7"
#define BLOCKDRAFT_COLUMNS_32 BLOCKDRAFT_COLUMNS_16 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define BLOCKDRAFT_COLUMNS_48 BLOCKDRAFT_COLUMNS_32 ",%16,%17,%18,%19,%20,%21,%22,%23"
#define BLOCKDRAFT_COLUMNS_64 BLOCKDRAFT_COLUMNS_48 ",%24,%25,%26,%27,%28,%29,%30,%31"
#define BLOCKDRAFT_COLUMNS_80 BLOCKDRAFT_COLUMNS_64 ",%32,%33,%34,%35,%36,%37,%38,%39"
#define BLOCKDRAFT_COLUMNS_96 BLOCKDRAFT_COLUMNS_80 ",%40,%41,%42,%43,%44,%45,%46,%47"
#define BLOCKDRAFT_COLUMNS_112 BLOCKDRAFT_COLUMNS_96 ",%48,%49,%50,%51,%52,%53,%54,%55"
#define BLOCKDRAFT_COLUMNS_128 BLOCKDRAFT_COLUMNS_112 ",%56,%57,%58,%59,%60,%61,%62,%63"
#define BLOCKDRAFT_COLUMNS_144 BLOCKDRAFT_COLUMNS_128 ",%64,%65,%66,%67,%68,%69,%70,%71"
#define BLOCKDRAFT_COLUMNS_160 BLOCKDRAFT_COLUMNS_144 ",%72,%73,%74,%75,%76,%77,%78,%79"
#define BLOCKDRAFT_MMA_OF(n, types, operands, ...)                                                      \
  if constexpr (N == n) {                                                                               \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #n types " {" BLOCKDRAFT_COLUMNS_##n "}," operands \
                 : BLOCKDRAFT_SUMS                                                                      \
                 : __VA_ARGS__);                                                                        \
  }
#define BLOCKDRAFT_MMA(...)           \
  BLOCKDRAFT_MMA_OF(16, __VA_ARGS__)  \
  BLOCKDRAFT_MMA_OF(32, __VA_ARGS__)  \
  BLOCKDRAFT_MMA_OF(48, __VA_ARGS__)  \
  BLOCKDRAFT_MMA_OF(64, __VA_ARGS__)  \
  BLOCKDRAFT_MMA_OF(80, __VA_ARGS__)  \
  BLOCKDRAFT_MMA_OF(96, __VA_ARGS__)  \
  BLOCKDRAFT_MMA_OF(112, __VA_ARGS__) \
  BLOCKDRAFT_MMA_OF(128, __VA_ARGS__) \
  BLOCKDRAFT_MMA_OF(144, __VA_ARGS__) \
  BLOCKDRAFT_MMA_OF(160, __VA_ARGS__)

namespace blockdraft::kernels {

class RaggedMma : public WarpgroupMma {
 public:
  static constexpr int kMaxColumns = 160;
  using Sums = Accumulator<kMaxColumns>;

  /// sum += a * transpose(the first N rows of b), where N is a multiple of 16. The 128 bytes of a tile's row hold
  /// `Element`s, which are Bf16 or Fp8.
  template <int N, class Element>
  __device__ static void add_transposed(Sums& sum, const Tile<64, 64>& a, const Tile<kMaxColumns, 64>& b) {
    const uint64_t a_start = describe(a);
    const uint64_t b_start = describe(b);
    pin(sum);
    begin();
#pragma unroll
    for (int k = 0; k < 64; k += 16) {
      const uint64_t left = a_start + offset<64>(0, k);
      const uint64_t right = b_start + offset<kMaxColumns>(0, k);
      if constexpr (std::is_same_v<Element, Fp8>) {
        BLOCKDRAFT_MMA("k32.f32.e4m3.e4m3", "%80, %81, 1, 1, 1;", "l"(left), "l"(right))
      } else {
        BLOCKDRAFT_MMA("k16.f32.bf16.bf16", "%80, %81, 1, 1, 1, 0, 0;", "l"(left), "l"(right))
      }
    }
    commit();
  }
};

}  // namespace blockdraft::kernels

#undef BLOCKDRAFT_SUMS
#undef BLOCKDRAFT_COLUMNS_16
#undef BLOCKDRAFT_COLUMNS_32
#undef BLOCKDRAFT_COLUMNS_48
#undef BLOCKDRAFT_COLUMNS_64
#undef BLOCKDRAFT_COLUMNS_80
#undef BLOCKDRAFT_COLUMNS_96
#undef BLOCKDRAFT_COLUMNS_112
#undef BLOCKDRAFT_COLUMNS_128
#undef BLOCKDRAFT_COLUMNS_144
#undef BLOCKDRAFT_COLUMNS_160
#undef BLOCKDRAFT_MMA_OF
#undef BLOCKDRAFT_MMA
