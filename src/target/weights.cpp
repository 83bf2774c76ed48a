#include "target/weights.h"

namespace blockdraft {
namespace {

constexpr double kTableDeviation = 0.02;  // of a random stand-in

}  // namespace

Vocabulary read_vocabulary(WeightSource& source, const TargetConfig& config, bool tied) {
  const auto table = [&](const char* name) {
    return source.tensor({name, {config.vocabulary, config.hidden}, 0, kTableDeviation});
  };
  const Tensor embedding = table("embed_tokens.weight");
  return {.embedding = embedding, .head = {.weight = tied ? embedding : table("lm_head.weight")}, .cap = config.logits};
}

Layer read_layer(WeightSource& source, const TargetConfig& config, int64_t layer) {
  return {config.layer_specs[layer], source, config.hidden, layer};
}

ops::Norm read_final_norm(WeightSource& source, const TargetConfig& config) {
  return WeightScope(source, config.hidden, config.final_norm).norm("norm", config.hidden);
}

}  // namespace blockdraft
