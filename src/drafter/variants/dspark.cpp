#include "drafter/variants/dspark.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/softplus.h>

#include "drafter/drafter.h"
#include "drafter/variants/head_backward.h"
#include "ops/decode/sampling.h"
#include "ops/gemm/gemm.h"
#include "ops/rowwise/embedding_gradient.h"

namespace blockdraft {
namespace {

enum HeadIndex { kMarkovIn, kMarkovOut, kConfidence, kConfidenceBias };

class DSpark final : public Variant {
 public:
  DSpark(const VariantSpec& spec, const Config& keys) : Variant(spec, keys), rank_(size("markov_rank")) {}

  void check(const DrafterConfig& config, const std::string& drafter) const override {
    require(!shifted() || config.block_size < kMaxBlockSize, drafter,
            " drafts a token at every slot, so its block size must be below ", kMaxBlockSize, ".");
  }

  VariantCost cost(const DrafterConfig& config) const override {
    return {.lookup_parameters = config.vocabulary * rank_,
            .bytes_per_logit_row = 4 * (4 * (config.hidden + rank_) + config.vocabulary / config.block_size)};
  }

  std::vector<Parameter> head_parameters(const DrafterConfig& config) const override {
    const auto to_zero = +[](const Tensor& weight) { weight.zero_(); };
    // An unshifted one starts from a DFlash drafter, whose drafts the head must not change at first.
    return {{"markov_head.markov_w1.weight", {config.vocabulary, rank_}},
            {"markov_head.markov_w2.weight", {config.vocabulary, rank_}, shifted() ? nullptr : to_zero},
            {"confidence_head.proj.weight", {1, config.hidden + rank_}},
            {"confidence_head.proj.bias", {1}, to_zero}};
  }

  void adjust_logits(const Drafter& drafter, const Tensor& /*hidden*/, const Tensor& anchors,
                     const Tensor& logits) const override {
    const Tensors& weights = drafter.weights().head;
    for (int64_t k = 0; k < logits.size(1); ++k) {
      const Tensor previous = k == 0 ? anchors : ops::greedy(drafter.backend(), logits.select(1, k - 1));
      logits.select(1, k).add_(
          ops::linear(drafter.backend(), weights[kMarkovIn].index_select(0, previous), {weights[kMarkovOut]}));
    }
  }

  // The auxiliary loss is the binary cross-entropy of the confidence against the overlap with the target's
  // distribution. No gradient flows into the overlap.
  std::optional<AuxiliaryLoss> head_forward_backward(const Drafter& drafter, const HeadInputs& inputs,
                                                     const LossFunction& compute_loss,
                                                     Gradients& gradients) const override {
    const Tensors& weights = drafter.weights().head;
    const Tensor code = weights[kMarkovIn].index_select(0, inputs.previous);
    ops::gemm(drafter.backend(),
              {.left = {code}, .right = {weights[kMarkovOut]}, .out = inputs.logits, .accumulate = true});
    const LossOutput main_loss = compute_loss();

    const Tensor joined = at::cat({inputs.hidden, code}, 1).to(at::kFloat);
    const Tensor confidence = (joined * weights[kConfidence]).sum(1) + weights[kConfidenceBias];
    const Tensor grad = (confidence.sigmoid() - main_loss.overlap).unsqueeze(1);
    const Tensor weighted = grad * main_loss.weights;
    gradients[kConfidence].add((joined * weighted).sum(0, /*keepdim=*/true));
    gradients[kConfidenceBias].add(weighted.sum(0));

    const Tensors grad_joined = (grad * weights[kConfidence]).split_with_sizes({inputs.hidden.size(1), rank_}, 1);
    const Tensor grad_code = weighted_linear_backward(drafter.backend(), inputs.logits, code, main_loss.weights,
                                                      weights[kMarkovOut], gradients[kMarkovOut]);
    ops::embedding_gradient(drafter.backend(), inputs.previous.unsqueeze(1), main_loss.weights,
                            grad_joined[1] + grad_code, gradients[kMarkovIn]);
    return AuxiliaryLoss{.loss = at::softplus(confidence) - main_loss.overlap * confidence,
                         .grad_hidden = grad_joined[0]};
  }

  bool reads_logits() const override { return true; }

 private:
  int64_t rank_;
};

}  // namespace

const VariantSpec& dspark_spec() {
  static const VariantSpec spec{
      .name = "dspark",
      .title = "DSpark",
      .make = construct_variant<DSpark>,
      .shifted = true,
      .needs_teacher = true,
      .size_keys = {{"markov_rank", 256}},
      .fixed_keys = {{"markov_head_type", "vanilla"},
                     {"enable_confidence_head", true},
                     {"confidence_head_with_markov", true}},
      .zlab_architecture = "Qwen3DSparkModel",
      .speculators_architecture = "DSparkDraftModel",
      .other_architectures = {"DSparkSpeculator"},
      .engine_method = "dspark",
      .engines_unwrap_speculators = true,
      .gguf_keys = {{"sample_from_anchor", "sample_from_anchor"}, {"has_confidence_head", "enable_confidence_head"}},
      .gguf_tensors = {{"markov_head.markov_w1", "markov_w1"},
                       {"markov_head.markov_w2", "markov_w2"},
                       {"confidence_head.proj", "conf_proj"}},
  };
  return spec;
}

}  // namespace blockdraft
