// Stands in for src/kernels/common/warpgroup.cuh. A Hopper kernel keeps its own tiling here, but not its instructions.
#pragma once

#include "kernels/common/mma.cuh"
#include "kernels/common/square_ptx.cuh"

namespace blockdraft::kernels {

inline int warpgroup_index() { return threadIdx.x / 128; }
inline void publish_to_warpgroups() {}

template <int Registers>
void give_up_registers() {}

template <int Registers>
void take_registers() {}

struct WarpgroupMma : WarpMma {
  /// sum += a * transpose(the first N rows of b), where the 128 bytes of a row hold `Element`s.
  template <int N, class Element, int Rows>
  static void add_rows_transposed(Accumulator<Rows>& sum, const Operand<64>& a, const Tile<Rows, 64>& b) {
    const auto mma = std::is_same_v<Element, Fp8> ? mma_fp8 : mma_bf16;
    for (int k = 0; k < 4; ++k) {
      for (int n = 0; n < N / 16; ++n) {
        uint32_t right[4];
        b.load_b_transposed(right, n * 16, k * 16);
        mma(sum.values[2 * n], a.squares[k], right[0], right[1]);
        mma(sum.values[2 * n + 1], a.squares[k], right[2], right[3]);
      }
    }
  }
};

}  // namespace blockdraft::kernels
