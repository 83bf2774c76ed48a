#include "drafter/variants/dflash2.h"

#include "drafter/drafter.h"
#include "ops/decode/sampling.h"
#include "ops/gemm/gemm.h"
#include "ops/variants/block_convolution.h"
#include "ops/variants/selector.h"

namespace blockdraft {
namespace {

enum SublayerIndex { kBaseKernel, kKernelProjection };
enum SavedIndex { kDeltas, kOutput };
enum HeadIndex { kPredecessors, kSuccessors, kHiddenProjection };
enum Side : int64_t { kBefore, kAfter, kSides };  // of the sublayer

void to_zero(const Tensor& weight) { weight.zero_(); }
void to_identity(const Tensor& base_kernel) { base_kernel.zero_().select(1, 0).fill_(1); }

/// The base kernel is [sides, kernel size, H], and deltas are [slots, sides * kernel size * groups].
ops::Convolution convolution(const Drafter& drafter, const Tensors& weights, const Tensor& deltas, Side side) {
  const Tensor& base_kernel = weights[kBaseKernel];
  return {.base = base_kernel[side],
          .deltas = deltas.unflatten(1, {kSides, base_kernel.size(1), -1}).select(1, side),
          .block_size = drafter.config().block_size};
}

/// Adds grad_out weight to `grad` within the GEMM, which spares a pass over it.
void add_linear_backward(const ops::Backend& backend, const Tensor& grad_out, const Tensor& weight,
                         const Tensor& grad) {
  const bool in_fp8 = backend.precision() == ops::Precision::kFp8 && ops::fits_fp8(weight.size(1), weight.size(0));
  ops::gemm(backend, {.left = in_fp8 ? ops::quantise(backend, grad_out) : ops::Operand{grad_out},
                      .right = in_fp8 ? ops::quantise_transposed(backend, weight) : ops::Operand{weight.t()},
                      .out = grad,
                      .accumulate = true,
                      .fast_sums = true});
}

ops::Selector selector_of(const Drafter& drafter) {
  const Tensors& weights = drafter.weights().head;
  return {weights[kPredecessors], weights[kSuccessors], weights[kHiddenProjection]};
}

class DFlash2 final : public Variant {
 public:
  DFlash2(const VariantSpec& spec, const Config& keys)
      : Variant(spec, keys),
        kernel_size_(size("conv_kernel_size")),
        group_(size("conv_group_size")),
        rank_(size("selector_rank")),
        candidates_(size("selector_top_k")) {}

  void check(const DrafterConfig& config, const std::string& drafter) const override {
    require(config.hidden % group_ == 0, drafter, " convolves groups of ", group_,
            " channels, which do not divide its hidden size of ", config.hidden, ".");
    require(kernel_size_ <= config.block_size, drafter, " convolves ", kernel_size_, " slots, and its block has ",
            config.block_size, ".");
    const auto most = std::min<int64_t>(config.vocabulary, ops::kMaxCandidates);
    require(candidates_ <= most, drafter, " selects among ", candidates_, " tokens, and the most is ", most, ".");
  }

  VariantCost cost(const DrafterConfig& config) const override {
    // A row of logits has the selector's gradient of its hidden state, five vectors of the rank, and for each candidate
    // a few numbers, the sort's copies and a share of the segment sum's partials.
    return {.lookup_parameters = 2 * config.vocabulary * rank_,
            .saved_per_slot = 2 * (2 * config.hidden + delta_width(config)),
            .temporary_per_slot = 3 * config.hidden,
            .bytes_per_logit_row = 4 * (config.hidden + 5 * rank_ + candidates_ * (16 + rank_ / 32))};
  }

  std::vector<Parameter> sublayer_parameters(const DrafterConfig& config, const std::string& sublayer) const override {
    return {{sublayer + "_conv.base_kernel", {kSides, kernel_size_, config.hidden}, to_identity},
            {sublayer + "_conv.kernel_projection.weight", {delta_width(config), config.hidden}, to_zero}};
  }

  std::vector<Parameter> head_parameters(const DrafterConfig& config) const override {
    return {{"candidate_selector.predecessor_codebook", {config.vocabulary, rank_}},
            {"candidate_selector.successor_codebook", {config.vocabulary, rank_}, to_zero},
            {"candidate_selector.hidden_projection.weight", {rank_, config.hidden}}};
  }

  bool has_pre_sublayer() const override { return true; }

  SublayerActivations pre_sublayer(const Drafter& drafter, const Tensors& weights,
                                   const Tensor& normed) const override {
    const Tensor deltas = drafter.project(normed, weights[kKernelProjection]);
    return {.input = ops::block_convolution(drafter.backend(), normed, convolution(drafter, weights, deltas, kBefore)),
            .saved = {deltas, Tensor()}};
  }

  Tensor post_sublayer(const Drafter& drafter, const Tensors& weights, SublayerActivations& kept,
                       const Tensor& output) const override {
    kept.saved[kOutput] = output;
    return ops::block_convolution(drafter.backend(), output,
                                  convolution(drafter, weights, kept.saved[kDeltas], kAfter));
  }

  Tensor post_sublayer_backward(const Drafter& drafter, const Tensors& weights, const SublayerActivations& kept,
                                const Tensor& grad, Gradients& gradients) const override {
    // Each side writes half of the base kernel's gradient. The other side comes second, and marks it as begun.
    ops::Gradient base{.sum = gradients[kBaseKernel].sum[kAfter], .empty = gradients[kBaseKernel].empty};
    return ops::block_convolution_backward(drafter.backend(), grad, kept.saved[kOutput],
                                           convolution(drafter, weights, kept.saved[kDeltas], kAfter), base);
  }

  Tensor pre_sublayer_backward(const Drafter& drafter, const Tensors& weights, const SublayerActivations& kept,
                               const Tensor& normed, const Tensor& grad, Gradients& gradients) const override {
    const ops::Backend& backend = drafter.backend();
    const Tensor& deltas = kept.saved[kDeltas];  // which both sides overwrite with their gradient
    ops::Gradient base{.sum = gradients[kBaseKernel].sum[kBefore],
                       .empty = !gradients[kBaseKernel].begin_contribution()};
    Tensor grad_normed =
        ops::block_convolution_backward(backend, grad, normed, convolution(drafter, weights, deltas, kBefore), base);
    ops::linear_weight_gradient(backend, deltas, normed, gradients[kKernelProjection]);
    add_linear_backward(backend, deltas, weights[kKernelProjection], grad_normed);
    return grad_normed;
  }

  void adjust_logits(const Drafter& drafter, const Tensor& hidden, const Tensor& anchors,
                     const Tensor& logits) const override {
    ops::selector_draft(drafter.backend(), selector_of(drafter), hidden, anchors, candidates_, logits);
  }

  // The auxiliary loss is the cross-entropy among the candidates. A label that is not one of them replaces the weakest.
  std::optional<AuxiliaryLoss> head_forward_backward(const Drafter& drafter, const HeadInputs& inputs,
                                                     const LossFunction& compute_loss,
                                                     Gradients& gradients) const override {
    const LossOutput main_loss = compute_loss();
    const auto [loss, grad_hidden] =
        ops::selector_loss(drafter.backend(), selector_of(drafter), drafter.vocabulary().head.weight,
                           {inputs.hidden, inputs.previous, inputs.labels, main_loss.weights, main_loss.candidates},
                           {gradients[kPredecessors], gradients[kSuccessors], gradients[kHiddenProjection]});
    return AuxiliaryLoss{loss, grad_hidden};
  }

  int64_t candidates() const override { return candidates_; }

 private:
  int64_t delta_width(const DrafterConfig& config) const { return kSides * kernel_size_ * (config.hidden / group_); }

  int64_t kernel_size_;
  int64_t group_;
  int64_t rank_;
  int64_t candidates_;
};

}  // namespace

const VariantSpec& dflash2_spec() {
  static const VariantSpec spec{
      .name = "dflash2",
      .title = "DFlash 2",
      .make = construct_variant<DFlash2>,
      .size_keys = {{"conv_kernel_size", 2}, {"conv_group_size", 16}, {"selector_rank", 256}, {"selector_top_k", 16}},
      .zlab_architecture = "DFlash2DraftModel",
      .speculators_architecture = "DFlash2DraftModel",
      .other_architectures = {"Qwen3DFlash2DraftModel"},
      .speculators_non_causal = true,
      .engine_method = "dflash",
      .gguf_keys = {{"conv_kernel_size", "conv_kernel_size"},
                    {"conv_group_size", "conv_group_size"},
                    {"selector_rank", "selector_rank"},
                    {"selector_top_k", "selector_top_k"}},
      .gguf_tensors = {{"attention_conv.base_kernel", "attn_conv_base"},
                       {"attention_conv.kernel_projection", "attn_conv_proj"},
                       {"mlp_conv.base_kernel", "ffn_conv_base"},
                       {"mlp_conv.kernel_projection", "ffn_conv_proj"},
                       {"candidate_selector.predecessor_codebook", "selector_predecessor"},
                       {"candidate_selector.successor_codebook", "selector_successor"},
                       {"candidate_selector.hidden_projection", "selector_hidden"}},
  };
  return spec;
}

}  // namespace blockdraft
