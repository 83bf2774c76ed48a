// Adds weighted rows to the rows of a table that their ids name, as a segment sum over the sorted ids.
#pragma once

#include "kernels/common/types.h"

namespace blockdraft::kernels {

constexpr int kIdsPerTile = 32;

struct EmbeddingGradient {
  const int32_t* ids;    // [count], ascending; negative ones are skipped
  const int64_t* order;  // [count]: where each id was before sorting
  const float* weights;  // [count], not sorted
  const float* rows;     // [count / ids_per_row, width]
  float* table;          // [any, width]
  float* partials;       // [tiles, width]: scratch
  int count;
  int ids_per_row;
  int width;  // a multiple of 8
};
void run(const EmbeddingGradient& arguments, Stream stream);

}  // namespace blockdraft::kernels
