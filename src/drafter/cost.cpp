#include "drafter/cost.h"

#include <numeric>

#include "drafter/variants/variant.h"

namespace blockdraft {
namespace {

int64_t activation_bytes(const DrafterConfig& config, int64_t element_bytes, const DrafterLoad& load) {
  const int64_t layers = std::ssize(config.layers);
  const int64_t slots = load.chunk_anchors * config.block_size;
  const VariantCost added = config.variant->cost(config);
  const int64_t logit_rows = std::min(load.head_rows, slots);
  // In FP8 a projection keeps its input as codes of half the size, and attention needs its result besides.
  const int64_t inputs = 2 * config.hidden + config.query_width() + config.mlp_width;
  const int64_t kept = added.saved_per_slot + 2 * (config.hidden + config.query_width() + config.mlp_width) +
                       3 * config.kv_width() + (load.in_fp8 ? inputs / 2 + config.query_width() : inputs);
  const int64_t at_head = slots * 4 * config.hidden + logit_rows * (2 * config.hidden + config.vocabulary +
                                                                    added.bytes_per_logit_row / element_bytes);
  const int64_t in_backward =
      slots * (3 * config.hidden + (load.in_fp8 ? 3 : 1) * config.mlp_width + added.temporary_per_slot);
  const int64_t context = load.tokens * ((load.in_fp8 ? 3 : 4) * config.hidden / 2 + layers * 3 * config.kv_width());
  const int64_t context_gradients = load.tokens * layers * 2 * config.kv_width();  // fp32
  return (slots * layers * kept + std::max(at_head, in_backward) + context) * element_bytes + 4 * context_gradients;
}

/// How many context tokens an anchor sees, on average over a row of `tokens`.
double mean_visible(double tokens, double window) {
  return window == 0 || window >= tokens ? tokens / 2 : window - window * window / (2 * tokens);
}

}  // namespace

DrafterCost drafter_cost(const DrafterConfig& config, int64_t element_bytes, const DrafterLoad& load) {
  const std::vector<int64_t> buckets = bucket_sizes(config);
  const int64_t parameters = std::reduce(buckets.begin(), buckets.end());
  const int64_t slots = load.anchors * config.block_size;
  const int64_t context_projections = std::ssize(config.layers) * 2 * config.kv_width() * config.hidden;
  // A GEMM costs 2 FLOPs for each weight and row, and as much again for each gradient that it needs.
  const int64_t gemm_flops =
      6 * slots * (parameters - buckets[kContextBucket] - config.variant->cost(config).lookup_parameters) +
      load.tokens * (4 * buckets[kContextBucket] + 6 * context_projections) +
      4 * load.anchors * config.drafts() * config.vocabulary * config.hidden;
  double visible = 0;
  for (const ops::Visibility& layer : config.layers) {
    visible += mean_visible(static_cast<double>(load.tokens), static_cast<double>(layer.window)) +
               static_cast<double>(config.block_size);
  }
  return {.parameters = parameters,
          .activation_bytes = activation_bytes(config, element_bytes, load),
          .gemm_flops = static_cast<double>(gemm_flops),
          .attention_flops = 12 * visible * static_cast<double>(slots * config.query_width())};
}

}  // namespace blockdraft
