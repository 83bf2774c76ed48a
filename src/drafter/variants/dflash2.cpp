#include "drafter/variants/dflash2.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/zeros_like.h>

#include "drafter/drafter.h"
#include "drafter/variants/head_backward.h"
#include "ops/decode/sampling.h"

namespace blockdraft {
namespace {

enum SublayerIndex { kBaseKernel, kKernelProjection };
enum SavedIndex { kDeltas, kOutput };
enum HeadIndex { kPredecessors, kSuccessors, kHiddenProjection };
enum Side : int64_t { kBefore, kAfter, kSides };  // of the sublayer

void to_zero(const Tensor& weight) { weight.zero_(); }
void to_identity(const Tensor& base_kernel) { base_kernel.zero_().select(1, 0).fill_(1); }

/// out[k] = sum over j of (base[j] + delta[k][j]) * x[k - j], within each block. A group of channels shares its delta.
class Convolution {
 public:
  /// base_kernel is [sides, kernel size, H], and deltas [slots, sides * kernel size * groups].
  Convolution(const Drafter& drafter, const Tensor& base_kernel, const Tensor& deltas, Side side)
      : side_(side),
        deltas_(deltas
                    .view({deltas.size(0) / drafter.config().block_size, drafter.config().block_size, kSides,
                           base_kernel.size(1), -1})
                    .select(2, side)),
        base_(base_kernel[side].unflatten(1, {deltas_.size(3), -1})) {}

  Tensor forward(const Tensor& input) const {
    const Tensor x = grouped(input);
    const Tensor out = coefficient(0).mul_(x);
    for (int64_t j = 1; j < base_.size(0); ++j) later(out, j).addcmul_(later(coefficient(j), j), earlier(x, j));
    return out.view_as(input);
  }

  /// Overwrites the deltas with their gradient.
  Tensor backward(const Tensor& grad_out, const Tensor& input, ops::Gradient& base_kernel) const {
    const Tensor x = grouped(input);
    const Tensor grad = grouped(grad_out);
    const Tensor grad_x = coefficient(0).mul_(grad);
    for (int64_t j = 1; j < base_.size(0); ++j) earlier(grad_x, j).addcmul_(later(coefficient(j), j), later(grad, j));

    const Tensor grad_base = at::zeros_like(base_kernel.sum);
    deltas_.zero_();
    for (int64_t j = 0; j < base_.size(0); ++j) {
      const Tensor grad_coefficient = later(grad, j) * earlier(x, j);
      grad_base[side_][j].copy_(grad_coefficient.flatten(0, 1).sum(0, /*keepdim=*/false, at::kFloat).flatten());
      later(deltas_.select(2, j), j).copy_(grad_coefficient.sum(3));
    }
    base_kernel.add(grad_base);
    return grad_x.view_as(input);
  }

 private:
  // All are [blocks, slots, groups, channels].
  Tensor grouped(const Tensor& rows) const { return rows.view({-1, deltas_.size(1), base_.size(1), base_.size(2)}); }
  Tensor coefficient(int64_t j) const { return (base_[j] + deltas_.select(2, j).unsqueeze(3)).contiguous(); }
  static Tensor later(const Tensor& blocks, int64_t j) { return blocks.slice(1, j); }
  static Tensor earlier(const Tensor& blocks, int64_t j) { return blocks.narrow(1, 0, blocks.size(1) - j); }

  Side side_;
  Tensor deltas_;  // [blocks, slots, kernel size, groups]
  Tensor base_;    // [kernel size, groups, channels]
};

/// ids [...] -> [..., rank] fp32.
Tensor codes(const Tensor& codebook, const Tensor& ids) {
  return codebook.index_select(0, ids.flatten()).to(at::kFloat).unflatten(0, ids.sizes());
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
    return {.lookup_parameters = 2 * config.vocabulary * rank_,
            .saved_per_slot = 2 * (2 * config.hidden + delta_width(config)),
            .temporary_per_slot = 3 * config.hidden,
            .bytes_per_logit_row = 4 * (3 * candidates_ * rank_ + 3 * config.hidden)};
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

  SublayerActivations pre_sublayer(const Drafter& drafter, const Tensors& weights,
                                   const Tensor& normed) const override {
    const Tensor deltas = drafter.project(normed, weights[kKernelProjection]);
    return {.input = Convolution(drafter, weights[kBaseKernel], deltas, kBefore).forward(normed),
            .saved = {deltas, Tensor()}};
  }

  Tensor post_sublayer(const Drafter& drafter, const Tensors& weights, SublayerActivations& kept,
                       const Tensor& output) const override {
    kept.saved[kOutput] = output;
    return Convolution(drafter, weights[kBaseKernel], kept.saved[kDeltas], kAfter).forward(output);
  }

  Tensor post_sublayer_backward(const Drafter& drafter, const Tensors& weights, const SublayerActivations& kept,
                                const Tensor& grad, Gradients& gradients) const override {
    return Convolution(drafter, weights[kBaseKernel], kept.saved[kDeltas], kAfter)
        .backward(grad, kept.saved[kOutput], gradients[kBaseKernel]);
  }

  Tensor pre_sublayer_backward(const Drafter& drafter, const Tensors& weights, const SublayerActivations& kept,
                               const Tensor& normed, const Tensor& grad, Gradients& gradients) const override {
    const Tensor grad_normed = Convolution(drafter, weights[kBaseKernel], kept.saved[kDeltas], kBefore)
                                   .backward(grad, normed, gradients[kBaseKernel]);
    ops::linear_weight_gradient(drafter.backend(), kept.saved[kDeltas], normed, gradients[kKernelProjection]);
    return grad_normed.add_(ops::linear_backward(drafter.backend(), kept.saved[kDeltas], {weights[kKernelProjection]}));
  }

  // The candidates are rescored and then shifted to keep their total probability. So every other token keeps its own,
  // which a tree can still use, and none of them can become the likeliest.
  void adjust_logits(const Drafter& drafter, const Tensor& hidden, const Tensor& anchors,
                     const Tensor& logits) const override {
    const Tensors& weights = drafter.weights().head;
    const auto by_block = [&](const Tensor& rows) { return rows.unflatten(0, {anchors.size(0), -1}); };
    const Tensor tokens = by_block(top_candidates(drafter, logits.flatten(0, 1)));
    const Tensor projected = by_block(ops::linear(drafter.backend(), hidden, {weights[kHiddenProjection]}));
    const Tensor successors = codes(weights[kSuccessors], tokens).mul_(projected.unsqueeze(2));
    const Tensor scores = logits.gather(2, tokens).to(at::kFloat);
    const Tensor before = scores.logsumexp(2, /*keepdim=*/true);
    Tensor previous = anchors.unsqueeze(1);
    for (int64_t k = 0; k < logits.size(1); ++k) {
      const Tensor own = scores.select(1, k);
      own.add_((successors.select(1, k) * codes(weights[kPredecessors], previous)).sum(2));
      previous = tokens.select(1, k).gather(1, own.argmax(1, /*keepdim=*/true));
    }
    logits.scatter_(2, tokens, scores.add_(before - scores.logsumexp(2, /*keepdim=*/true)).to(logits.dtype()));
  }

  // The auxiliary loss is the cross-entropy among the candidates. A label that is not one of them replaces the weakest.
  std::optional<AuxiliaryLoss> head_forward_backward(const Drafter& drafter, const HeadInputs& inputs,
                                                     const LossFunction& compute_loss,
                                                     Gradients& gradients) const override {
    const Tensors& weights = drafter.weights().head;
    const Tensor label = inputs.labels.clamp_min(0).to(at::kLong).unsqueeze(1);
    const Tensor tokens = top_candidates(drafter, inputs.logits);
    const Tensor weakest = tokens.narrow(1, candidates_ - 1, 1);
    weakest.copy_(weakest.where((tokens == label).any(1, /*keepdim=*/true), label));
    const Tensor one_hot = (tokens == label).to(at::kFloat);

    const Tensor projected = ops::linear(drafter.backend(), inputs.hidden, {weights[kHiddenProjection]});
    const Tensor predecessor = codes(weights[kPredecessors], inputs.previous);
    const Tensor successors = codes(weights[kSuccessors], tokens);
    const Tensor context = (predecessor * projected).unsqueeze(1);
    const Tensor log_probs = (inputs.logits.gather(1, tokens) + (successors * context).sum(2)).log_softmax(1);

    const Tensor row_weights = compute_loss().weights;
    const Tensor grad = log_probs.exp() - one_hot;
    inputs.logits.scatter_(1, tokens, (inputs.logits.gather(1, tokens) + grad).to(inputs.logits.dtype()));
    const Tensor grad_context = (successors * grad.unsqueeze(2)).sum(1);
    lookup_backward(((grad * row_weights).unsqueeze(2) * context).flatten(0, 1), tokens.flatten(),
                    gradients[kSuccessors]);
    lookup_backward(grad_context * projected * row_weights, inputs.previous, gradients[kPredecessors]);
    return AuxiliaryLoss{.loss = -(log_probs * one_hot).sum(1),
                         .grad_hidden = weighted_linear_backward(
                             drafter.backend(), (grad_context * predecessor).to(projected.dtype()), inputs.hidden,
                             row_weights, weights[kHiddenProjection], gradients[kHiddenProjection])};
  }

 private:
  int64_t delta_width(const DrafterConfig& config) const { return kSides * kernel_size_ * (config.hidden / group_); }

  /// [rows, candidates] int64, the likeliest first.
  Tensor top_candidates(const Drafter& drafter, const Tensor& logits) const {
    return ops::likeliest(drafter.backend(), logits, candidates_).tokens.to(at::kLong);
  }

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
      .extends_dflash = true,
      .size_keys = {{"conv_kernel_size", 2}, {"conv_group_size", 16}, {"selector_rank", 256}, {"selector_top_k", 16}},
      .zlab_architecture = "DFlash2DraftModel",
      .speculators_architecture = "DFlash2DraftModel",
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
