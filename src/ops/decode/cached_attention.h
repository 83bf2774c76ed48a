// Attention while decoding.
#pragma once

#include "ops/decode/kv_cache.h"

namespace blockdraft::ops {

/// queries [S * W, heads, d], contiguous -> the same shape. The step's own keys and values must be in `layer` already.
/// Within the window, a node sees the cached tokens, and either its path (causal) or all the nodes of its chain.
/// `sinks` are optional, and as in an AttentionPattern.
Tensor cached_attention(const Backend& backend, const Tensor& queries, const Tensor& layer, const Step& step,
                        const Visibility& visibility = {.causal = true}, const Tensor& sinks = {});

/// What `cached_attention` runs where it has no kernel: the reference implementation, or on the CPU a faster loop.
Tensor cached_attention_reference(const Tensor& queries, const Tensor& layer, const Step& step,
                                  const Visibility& visibility, const Tensor& sinks = {});
Tensor cached_attention_on_cpu(const Tensor& queries, const Tensor& layer, const Step& step,
                               const Visibility& visibility, const Tensor& sinks = {});

/// The loop takes head sizes that are a multiple of this.
constexpr int kCpuLanes = 8;

}  // namespace blockdraft::ops
