// One description for the quantised matrices of all checkpoint layouts, and the way back to plain numbers.
#pragma once

#include <compare>

#include <ATen/core/Tensor.h>

namespace blockdraft {

/// A matrix of small numbers, as a view of a checkpoint's tensor.
struct Codes {
  enum Packing {
    kNone,        // each element is one number
    kIntegers,    // each element holds several unsigned ones, the first in its lowest bits
    kAwq,         // eight of four bits: those at even places, then those at odd ones
    kFloats4Bit,  // two e2m1 floats
  };

  at::Tensor words;  // [rows, columns], but shorter along `dim` if they are packed
  Packing packing = kNone;
  int64_t bits = 0;
  int64_t dim = 1;
  int64_t offset = 0;  // is subtracted from each

  int64_t per_word() const { return packing == kNone ? 1 : 8 * words.element_size() / bits; }
  /// The block [rows, columns] of the numbers that starts at row `first`, in fp32.
  at::Tensor unpack(int64_t first, int64_t rows, int64_t columns, at::Device device) const;
};

/// The part of a matrix that shares a scale.
struct ScaleBlock {
  int64_t rows = 0;
  int64_t columns = 0;

  auto operator<=>(const ScaleBlock&) const = default;
};

/// value = (code - zero) * scale * factor, with one zero and one scale for each block.
struct QuantisedMatrix {
  Codes codes;
  at::Tensor scales;  // [blocks down, blocks across]. A byte n stands for 2^(n - 127).
  ScaleBlock block;
  Codes zeros;        // shaped as the scales; optional
  at::Tensor groups;  // [columns]: the block across to which each column belongs; optional
  double factor = 1;

  /// Computes in fp32 on the device of `out` [rows, columns], a few rows at a time. Only stored bytes cross to it.
  void dequantise_into(const at::Tensor& out) const;
};

}  // namespace blockdraft
