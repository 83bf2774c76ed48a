// The arguments of Muon's elementwise kernels. Buffers consist of aligned vectors of eight values.
#pragma once

#include "kernels/common/types.h"

namespace blockdraft::kernels {

struct MuonMomentum {
  float* gradient;     // [size]: becomes the direction
  float* mean;         // [size]
  const float* scale;  // of the gradient; 0 skips the step
  float momentum;
  int64_t size;
};
void run(const MuonMomentum& arguments, Stream stream);

struct MuonStep {
  const float* direction;  // this and the next two are [size]
  float* master;
  Bf16* weights;
  const float* scale;  // 0 skips the step
  float rate;
  float kept_weight;
  int64_t size;
};
void run(const MuonStep& arguments, Stream stream);

}  // namespace blockdraft::kernels
