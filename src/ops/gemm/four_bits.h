// Matrices that are held in four bits. Those of a Linear are:
//   weight       [rows, columns / 2] bytes, with the earlier code in the low half
//   scales       [rows, groups] floats, as the checkpoint has them
//   zeros        [rows, groups] bytes if the codes are unsigned integers, and undefined if they are e2m1 floats
//   row_scales   [rows] fp32
#pragma once

#include "ops/gemm/linear.h"

namespace blockdraft::ops {

/// Integers from 0 to 15 -> the fp32 values of those e2m1 floats.
Tensor decode_e2m1(const Tensor& codes);

/// In fp32. A byte n stands for 2^(n - 127).
Tensor decode_scales(const Tensor& scales);

Linear four_bit_layer(Tensor codes, Tensor scales, Tensor zeros, Tensor row_scales);

/// `count` rows of the layer's weight, in fp32.
Tensor dequantise_four_bits(const Linear& layer, int64_t first, int64_t count);

}  // namespace blockdraft::ops
