// Attention while decoding.
#pragma once

#include "ops/decode/kv_cache.h"

namespace blockdraft::ops {

/// queries [S * W, heads, d], contiguous -> the same shape. The step's own keys and values must be in `layer` already.
/// A node sees the cached tokens less than `window` positions back, and of its tree either its path (causal) or all.
Tensor cached_attention(const Backend& backend, const Tensor& queries, const Tensor& layer, const Step& step,
                        const Visibility& visibility = {.causal = true});

/// What `cached_attention` runs where it has no kernel: the reference implementation, or on the CPU a faster loop.
Tensor cached_attention_reference(const Tensor& queries, const Tensor& layer, const Step& step,
                                  const Visibility& visibility);
Tensor cached_attention_on_cpu(const Tensor& queries, const Tensor& layer, const Step& step,
                               const Visibility& visibility);

/// The loop takes head sizes that are a multiple of this.
constexpr int kCpuLanes = 8;

}  // namespace blockdraft::ops
