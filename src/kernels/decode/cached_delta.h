// Gated DeltaNet while decoding, in fp32; ops/decode/cached_delta.h gives the meanings.
#pragma once

#include "kernels/decode/step.h"
#include "kernels/gemm/quantise.h"

namespace blockdraft::kernels {

/// The head size, of keys and of values.
constexpr int kCachedDeltaSize = 128;

/// Each step of one token saves its update. A step that finds this many saved first writes them into the state.
constexpr int kStepsPerWrite = 6;
/// In place of that count, for a row whose result nothing needs.
constexpr int kPaddingRow = -1;
/// Updates are saved only with a convolution of this width, and at most this many value heads for each key head.
constexpr int kDeferredTaps = 4;
constexpr int kMostDeferredGroup = 4;

/// One layer, or the first of several that lie one after another.
struct DeltaMemory {
  float* states;      // [max_sequences, value heads, size, size]
  Bf16* recent;       // [max_sequences, taps - 1, channels]
  Bf16* inputs;       // [rows, channels]; null in a step of one token
  float* features;    // [rows, channels]
  float* log_decays;  // [rows, value heads]
  float* updates;     // [rows, value heads, size]; null in a step of one token
  int max_sequences;
  int key_heads;
  int value_heads;
  int taps;

  constexpr int channels() const { return (2 * key_heads + value_heads) * kCachedDeltaSize; }
};

struct CachedDelta {
  Step step;
  DeltaMemory memory;
  const Bf16* qkv;
  const Bf16* z;
  const Bf16* a;
  const Bf16* b;
  int64_t qkv_stride;
  int64_t z_stride;
  int64_t a_stride;
  int64_t b_stride;
  const float* conv;
  const float* decay_rate;
  const float* dt_bias;
  const float* gain;
  float eps;
  float* betas;             // scratch, [rows, value heads]
  float* readings;          // scratch for trees, [rows, value heads, 2, size]
  float* overlaps;          // scratch for trees, [rows, key heads, 2, kPathLength]
  Bf16* out;                // [rows, value heads, size]
  QuantisedRows quantised;  // in place of `out`, with a scale for each block
};
void run(const CachedDelta& arguments, Stream stream);

/// A step of one token that saves its update. It needs no scratch, and of `memory` only `states` and `recent`.
struct DeferredDelta {
  CachedDelta delta;
  const int32_t* counts;  // [batch_size]: of the updates that are saved already
  float* keys;            // [max_sequences, key heads, kStepsPerWrite, size]
  float* updates;         // [max_sequences, value heads, kStepsPerWrite, size]
  float* log_decays;      // [max_sequences, value heads, kStepsPerWrite]: from the state to each step
};
void run(const DeferredDelta& arguments, Stream stream);

struct FoldPath {
  DeltaMemory memory;
  int layers;
  const int32_t* sequences;
  const int32_t* paths;  // [batch_size, kPathLength]
  int batch_size;
  int width;
  int64_t row_capacity;  // of a layer
};
void run(const FoldPath& arguments, Stream stream);

}  // namespace blockdraft::kernels
