// The instructions that a whole warp executes together.
#include "kernels/common/ptx.cuh"

namespace blockdraft::kernels {
namespace {

using emulator::kLanes;
using emulator::Lanes;

template <class Operands>
Operands& of_lane(const Lanes& lanes, int lane) {
  if (lanes[lane] == nullptr) emulator::expect(false, "a matrix instruction lacks a lane");
  return *static_cast<Operands*>(lanes[lane]);
}

struct Mma {
  float* sum;
  const uint32_t* a;
  std::array<uint32_t, 2> b;
};

/// A register holds two bf16 or one tf32.
template <int PerRegister>
void multiply(const Lanes& lanes) {
  constexpr int kDepth = 8 * PerRegister;
  const auto element = [](uint32_t bits, int i) {
    return __uint_as_float(PerRegister == 1 ? bits & ~0x1fffU : bits >> 16 * i << 16);
  };
  float a[16][kDepth];
  float b[kDepth][8];
  for (int lane = 0; lane < kLanes; ++lane) {
    const Mma& mma = of_lane<Mma>(lanes, lane);
    for (int half = 0; half < 2; ++half) {
      for (int i = 0; i < PerRegister; ++i) {
        const int k = (half * 4 + lane % 4) * PerRegister + i;
        a[lane / 4][k] = element(mma.a[2 * half], i);
        a[lane / 4 + 8][k] = element(mma.a[2 * half + 1], i);
        b[k][lane / 4] = element(mma.b[half], i);
      }
    }
  }
  for (int row = 0; row < 16; ++row) {
    float sums[8] = {};
    for (int k = 0; k < kDepth; ++k) {
      for (int n = 0; n < 8; ++n) sums[n] += a[row][k] * b[k][n];
    }
    for (int n = 0; n < 8; ++n) of_lane<Mma>(lanes, row % 8 * 4 + n / 2).sum[row / 8 * 2 + n % 2] += sums[n];
  }
}

struct Load {
  uint32_t* out;
  const uint16_t* row;
};

template <bool Transposed>
void load(const Lanes& lanes) {
  for (int lane = 0; lane < kLanes; ++lane) {
    for (int matrix = 0; matrix < 4; ++matrix) {
      const auto element = [&](int row, int column) -> uint32_t {
        if (Transposed) std::swap(row, column);
        return of_lane<Load>(lanes, matrix * 8 + row).row[column];
      };
      of_lane<Load>(lanes, lane).out[matrix] = element(lane / 4, lane % 4 * 2) | element(lane / 4, lane % 4 * 2 + 1)
                                                                                     << 16;
    }
  }
}

void join_load(Load operands, void (*instruction)(const Lanes&)) {
  emulator::expect(std::bit_cast<uintptr_t>(operands.row) % 16 == 0, "misaligned matrix row");
  emulator::converge(~0U, &operands, instruction);
}

}  // namespace

void mma_bf16(float (&sum)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  Mma operands{sum, a, {b0, b1}};
  emulator::converge(~0U, &operands, multiply<2>);
}

void mma_tf32(float (&sum)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  Mma operands{sum, a, {b0, b1}};
  emulator::converge(~0U, &operands, multiply<1>);
}

void load_matrices(uint32_t (&out)[4], const void* row) {
  join_load({out, static_cast<const uint16_t*>(row)}, load<false>);
}

void load_matrices_transposed(uint32_t (&out)[4], const void* row) {
  join_load({out, static_cast<const uint16_t*>(row)}, load<true>);
}

}  // namespace blockdraft::kernels
