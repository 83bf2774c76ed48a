// Cuts each expert's pairs into the batches that thread blocks multiply.
#pragma once

#include "kernels/common/tile.cuh"
#include "kernels/moe/experts.h"

namespace blockdraft::kernels {

struct Batch {
  int expert;
  const int32_t* pairs;
  int count;  // 0 past the last batch
};

/// Batches of up to `Size` pairs, numbered over all experts. An expert has as few as possible, and all but its last
/// have one size: the least multiple of `Multiple` that suffices.
template <int Size, int Multiple = Size>
class Batches {
 public:
  /// A whole warp calls this, with numbers that never decrease.
  __device__ Batch find(const TokenExpertPairs& pairs, int number) {
    for (; first_expert_ < pairs.experts; first_expert_ += 32) {
      const int count = first_expert_ + lane_index() < pairs.experts ? pairs.counts[first_expert_ + lane_index()] : 0;
      const int batches = (count + Size - 1) / Size;
      int end = batches;
#pragma unroll
      for (int distance = 1; distance < 32; distance *= 2) {
        const int earlier = __shfl_up_sync(~0U, end, distance);
        if (lane_index() >= distance) end += earlier;
      }
      end += first_batch_;
      if (const uint32_t beyond = __ballot_sync(~0U, end > number)) {
        const int lane = __ffs(beyond) - 1;
        return cut(pairs, first_expert_ + lane, __shfl_sync(~0U, count, lane),
                   number - __shfl_sync(~0U, end - batches, lane));
      }
      first_batch_ = __shfl_sync(~0U, end, 31);
    }
    return {};
  }

 private:
  static_assert(Size % Multiple == 0);

  /// Batch `index` of an expert that has `count` pairs.
  __device__ static Batch cut(const TokenExpertPairs& pairs, int expert, int count, int index) {
    const int unit = (count + Size - 1) / Size * Multiple;
    const int size = Multiple == Size ? Size : (count + unit - 1) / unit * Multiple;
    return {expert, pairs.of_expert + static_cast<int64_t>(expert) * pairs.tokens + index * size,
            min(count - index * size, size)};
  }

  // Where the last search ended.
  int first_expert_ = 0;
  int first_batch_ = 0;
};

}  // namespace blockdraft::kernels
