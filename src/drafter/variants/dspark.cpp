#include "drafter/variants/dspark.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/softplus.h>

#include "drafter/drafter.h"
#include "ops/gemm/gemm.h"
#include "ops/decode/sampling.h"

namespace blockdraft {
namespace {

enum HeadIndex { kMarkovIn, kMarkovOut, kConfidence, kConfidenceBias };

class DSpark final : public Variant {
 public:
  explicit DSpark(const Config& keys) : rank_(keys.size("markov_rank", 256)) {}

  std::string name() const override { return "dspark"; }
  std::vector<std::string> architectures() const override {
    return {"Qwen3DSparkModel", "DSparkSpeculator", "DSparkDraftModel"};
  }
  Json keys() const override {
    return {{"markov_rank", rank_},
            {"markov_head_type", "vanilla"},
            {"enable_confidence_head", true},
            {"confidence_head_with_markov", true},
            {"sample_from_anchor", true}};
  }

  void check(const DrafterConfig& config, const std::string& drafter) const override {
    require(config.block_size < kMaxBlockSize, drafter,
            " drafts a token at every slot, so its block size must be below ", kMaxBlockSize, ".");
  }

  Overhead overhead(const DrafterConfig& config) const override {
    return {.looked_up = config.vocabulary * rank_,
            .bytes_per_logit_row = 4 * (4 * (config.hidden + rank_) + config.vocabulary / config.block_size)};
  }

  bool shifted() const override { return true; }
  bool extends_dflash() const override { return false; }
  bool needs_teacher() const override { return true; }

  std::vector<Parameter> head(const DrafterConfig& config) const override {
    return {{"markov_head.markov_w1.weight", {config.vocabulary, rank_}},
            {"markov_head.markov_w2.weight", {config.vocabulary, rank_}},
            {"confidence_head.proj.weight", {1, config.hidden + rank_}},
            {"confidence_head.proj.bias", {1}, [](const Tensor& bias) { bias.zero_(); }}};
  }

  void amend(const Drafter& drafter, const Tensor& /*hidden*/, const Tensor& anchors,
             const Tensor& logits) const override {
    const Tensors& weights = drafter.weights().head;
    for (int64_t k = 0; k < logits.size(1); ++k) {
      const Tensor previous = k == 0 ? anchors : ops::greedy(drafter.backend(), logits.select(1, k - 1));
      logits.select(1, k).add_(
          ops::linear(drafter.backend(), weights[kMarkovIn].index_select(0, previous), {weights[kMarkovOut]}));
    }
  }

  // The confidence learns the overlap, which is held constant, by binary cross-entropy.
  std::optional<AuxiliaryLoss> score(const Drafter& drafter, const Slots& slots, const LossFunction& judge,
                                 Gradients& gradients) const override {
    const Tensors& weights = drafter.weights().head;
    const Tensor code = weights[kMarkovIn].index_select(0, slots.previous);
    ops::gemm(drafter.backend(),
                  {.left = {code}, .right = {weights[kMarkovOut]}, .out = slots.logits, .accumulate = true});
    const LossOutput verdict = judge();

    const Tensor inputs = at::cat({slots.hidden, code}, 1).to(at::kFloat);
    const Tensor confidence = (inputs * weights[kConfidence]).sum(1) + weights[kConfidenceBias];
    const Tensor grad = (confidence.sigmoid() - verdict.overlap).unsqueeze(1);
    const Tensor weighted = grad * verdict.weights;
    gradients[kConfidence].add((inputs * weighted).sum(0, /*keepdim=*/true));
    gradients[kConfidenceBias].add(weighted.sum(0));

    const Tensors grad_inputs = (grad * weights[kConfidence]).split_with_sizes({slots.hidden.size(1), rank_}, 1);
    const Tensor grad_code = through_matrix(drafter.backend(), slots.logits, code, verdict.weights, weights[kMarkovOut],
                                            gradients[kMarkovOut]);
    through_lookup((grad_inputs[1] + grad_code) * verdict.weights, slots.previous, gradients[kMarkovIn]);
    return AuxiliaryLoss{.loss = at::softplus(confidence) - verdict.overlap * confidence, .grad_hidden = grad_inputs[0]};
  }

 private:
  int64_t rank_;
};

}  // namespace

std::shared_ptr<const Variant> make_dspark(const Config& keys) { return std::make_shared<DSpark>(keys); }

}  // namespace blockdraft
