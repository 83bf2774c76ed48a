// How a layer's weight matrix is stored, and the shape of the matrix that it stands for.
#pragma once

#include <cstdint>

namespace blockdraft::ops {

struct WeightFormat {
  enum Encoding {
    kDense,      // one bf16 or fp32 number for each value
    kFp8Rows,    // FP8 codes, with an fp32 scale for each row
    kFp8Blocks,  // FP8 codes, with an fp32 scale for each 128 x 128 block
    kFourBits,   // two codes in a byte, with a scale for each group of columns. Only experts take it
  };

  Encoding encoding = kDense;
  // The logical shape: a layer's outputs and inputs, whatever the shape of the tensor that stores them.
  int64_t rows = 0;
  int64_t columns = 0;

  bool quantised() const { return encoding != kDense; }
  bool operator==(const WeightFormat&) const = default;
};

}  // namespace blockdraft::ops
