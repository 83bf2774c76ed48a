// The widest wgmma, which gives a warpgroup [64, 256] sums and reads the least shared memory for each of them.
// tests/emulator/kernels/hopper/wide_mma.cuh stands in for this file.
#pragma once

#include <type_traits>

#include "kernels/hopper/warpgroup.cuh"

#define BLOCKDRAFT_ALL_128                                                       \
  "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,"                       \
  "%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31,"             \
  "%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47,"             \
  "%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63,"             \
  "%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79,"             \
  "%80,%81,%82,%83,%84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95,"             \
  "%96,%97,%98,%99,%100,%101,%102,%103,%104,%105,%106,%107,%108,%109,%110,%111," \
  "%112,%113,%114,%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127"
#define BLOCKDRAFT_SUMS_64(i) \
  BLOCKDRAFT_SUMS_16(i), BLOCKDRAFT_SUMS_16(i + 4), BLOCKDRAFT_SUMS_16(i + 8), BLOCKDRAFT_SUMS_16(i + 12)
#define BLOCKDRAFT_MMA(types, transposes)                                           \
  asm volatile("wgmma.mma_async.sync.aligned.m64n256" types " {" BLOCKDRAFT_ALL_128 \
               "}, %128, %129, 1, 1, 1" transposes ";"                              \
               : BLOCKDRAFT_SUMS_64(0), BLOCKDRAFT_SUMS_64(16)                      \
               : "l"(left), "l"(right))

namespace blockdraft::kernels {

class WideMma : public WarpgroupMma {
 public:
  using Sums = Accumulator<256>;
  static constexpr int kDepth = 64;

  /// sum += a * transpose(b). Two warpgroups take half of a's rows each. The 128 bytes of a tile's row hold `Element`s,
  /// which are Bf16 or Fp8.
  template <class Element>
  __device__ static void add_transposed(Sums& sum, const Tile<128, kDepth>& a, const Tile<256, kDepth>& b) {
    const uint64_t a_start = describe(a) + offset<128>(warpgroup_index() % 2 * 64, 0);
    const uint64_t b_start = describe(b);
    begin();
#pragma unroll
    for (int k = 0; k < kDepth; k += 16) {
      const uint64_t left = a_start + offset<128>(0, k);
      const uint64_t right = b_start + offset<256>(0, k);
      if constexpr (std::is_same_v<Element, Fp8>) {
        BLOCKDRAFT_MMA("k32.f32.e4m3.e4m3", "");
      } else {
        BLOCKDRAFT_MMA("k16.f32.bf16.bf16", ", 0, 0");
      }
    }
    commit();
  }
};

}  // namespace blockdraft::kernels

#undef BLOCKDRAFT_ALL_128
#undef BLOCKDRAFT_SUMS_64
#undef BLOCKDRAFT_MMA
