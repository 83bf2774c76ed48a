#include "drafter/variants/dflash2.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/zeros_like.h>

#include "drafter/drafter.h"
#include "ops/decode/sampling.h"

namespace blockdraft {
namespace {

enum AroundIndex { kBaseKernel, kKernelProjection };
enum HeadIndex { kPredecessors, kSuccessors, kHiddenProjection };
enum Side : int64_t { kBefore, kAfter, kSides };

void to_zero(const Tensor& weight) { weight.zero_(); }
void to_identity(const Tensor& base_kernel) { base_kernel.zero_().select(1, 0).fill_(1); }

/// out[k] = sum over j of (base[j] + delta[k][j]) * x[k - j], within each block. A group of channels shares its delta.
class Convolution {
 public:
  /// kernels [slots, sides * taps * groups] holds the deltas.
  Convolution(const Drafter& drafter, const Tensor& base_kernel, const Tensor& kernels, Side side)
      : side_(side),
        deltas_(kernels
                    .view({kernels.size(0) / drafter.config().block_size, drafter.config().block_size, kSides,
                           base_kernel.size(1), -1})
                    .select(2, side)),
        base_(base_kernel[side].unflatten(1, {deltas_.size(3), -1})) {}

  Tensor forward(const Tensor& input) const {
    const Tensor x = grouped(input);
    const Tensor out = tap(0).mul_(x);
    for (int64_t j = 1; j < base_.size(0); ++j) later(out, j).addcmul_(later(tap(j), j), earlier(x, j));
    return out.view_as(input);
  }

  /// Overwrites the deltas with their gradient.
  Tensor backward(const Tensor& grad_out, const Tensor& input, ops::Gradient& base_kernel) const {
    const Tensor x = grouped(input);
    const Tensor grad = grouped(grad_out);
    const Tensor grad_x = tap(0).mul_(grad);
    for (int64_t j = 1; j < base_.size(0); ++j) earlier(grad_x, j).addcmul_(later(tap(j), j), later(grad, j));

    const Tensor grad_base = at::zeros_like(base_kernel.sum);
    deltas_.zero_();
    for (int64_t j = 0; j < base_.size(0); ++j) {
      const Tensor grad_tap = later(grad, j) * earlier(x, j);
      grad_base[side_][j].copy_(grad_tap.flatten(0, 1).sum(0, /*keepdim=*/false, at::kFloat).flatten());
      later(deltas_.select(2, j), j).copy_(grad_tap.sum(3));
    }
    base_kernel.add(grad_base);
    return grad_x.view_as(input);
  }

 private:
  // All are [blocks, slots, groups, channels].
  Tensor grouped(const Tensor& rows) const { return rows.view({-1, deltas_.size(1), base_.size(1), base_.size(2)}); }
  Tensor tap(int64_t j) const { return (base_[j] + deltas_.select(2, j).unsqueeze(3)).contiguous(); }
  static Tensor later(const Tensor& blocks, int64_t j) { return blocks.slice(1, j); }
  static Tensor earlier(const Tensor& blocks, int64_t j) { return blocks.narrow(1, 0, blocks.size(1) - j); }

  Side side_;
  Tensor deltas_;  // [blocks, slots, taps, groups]
  Tensor base_;    // [taps, groups, channels]
};

/// ids [...] -> [..., rank] fp32.
Tensor codes(const Tensor& codebook, const Tensor& ids) {
  return codebook.index_select(0, ids.flatten()).to(at::kFloat).unflatten(0, ids.sizes());
}

class DFlash2 final : public Variant {
 public:
  explicit DFlash2(const Config& keys)
      : taps_(keys.size("conv_kernel_size", 2)),
        group_(keys.size("conv_group_size", 16)),
        rank_(keys.size("selector_rank", 256)),
        candidates_(keys.size("selector_top_k", 16)) {}

  std::string name() const override { return "dflash2"; }
  std::vector<std::string> architectures() const override { return {"DFlash2DraftModel"}; }
  Json keys() const override {
    return {{"conv_kernel_size", taps_},
            {"conv_group_size", group_},
            {"selector_rank", rank_},
            {"selector_top_k", candidates_}};
  }

  void check(const DrafterConfig& config, const std::string& drafter) const override {
    require(config.hidden % group_ == 0, drafter, " convolves groups of ", group_,
            " channels, which do not divide its hidden size of ", config.hidden, ".");
    require(taps_ <= config.block_size, drafter, " convolves ", taps_, " slots, and its block has ", config.block_size,
            ".");
    const auto most = std::min<int64_t>(config.vocabulary, ops::kMaxCandidates);
    require(candidates_ <= most, drafter, " selects among ", candidates_, " tokens, and the most is ", most, ".");
  }

  Overhead overhead(const DrafterConfig& config) const override {
    return {.looked_up = 2 * config.vocabulary * rank_,
            .kept_per_slot = 2 * (2 * config.hidden + deltas(config)),
            .passing_per_slot = 3 * config.hidden,
            .bytes_per_logit_row = 4 * (3 * candidates_ * rank_ + 3 * config.hidden)};
  }

  std::vector<Parameter> around(const DrafterConfig& config, const std::string& sublayer) const override {
    return {{sublayer + "_conv.base_kernel", {kSides, taps_, config.hidden}, to_identity},
            {sublayer + "_conv.kernel_projection.weight", {deltas(config), config.hidden}, to_zero}};
  }

  std::vector<Parameter> head(const DrafterConfig& config) const override {
    return {{"candidate_selector.predecessor_codebook", {config.vocabulary, rank_}},
            {"candidate_selector.successor_codebook", {config.vocabulary, rank_}, to_zero},
            {"candidate_selector.hidden_projection.weight", {rank_, config.hidden}}};
  }

  Wrapped enter(const Drafter& drafter, const Tensors& weights, const Tensor& normed) const override {
    const Tensor kernels = drafter.project(normed, weights[kKernelProjection]);
    return {.input = Convolution(drafter, weights[kBaseKernel], kernels, kBefore).forward(normed), .kernels = kernels};
  }

  Tensor leave(const Drafter& drafter, const Tensors& weights, Wrapped& kept, const Tensor& output) const override {
    kept.output = output;
    return Convolution(drafter, weights[kBaseKernel], kept.kernels, kAfter).forward(output);
  }

  Tensor leave_backward(const Drafter& drafter, const Tensors& weights, const Wrapped& kept, const Tensor& grad,
                        Gradients& gradients) const override {
    return Convolution(drafter, weights[kBaseKernel], kept.kernels, kAfter)
        .backward(grad, kept.output, gradients[kBaseKernel]);
  }

  Tensor enter_backward(const Drafter& drafter, const Tensors& weights, const Wrapped& kept, const Tensor& normed,
                        const Tensor& grad, Gradients& gradients) const override {
    const Tensor grad_normed = Convolution(drafter, weights[kBaseKernel], kept.kernels, kBefore)
                                   .backward(grad, normed, gradients[kBaseKernel]);
    ops::linear_weight_gradient(drafter.backend(), kept.kernels, normed, gradients[kKernelProjection]);
    return grad_normed.add_(ops::linear_backward(drafter.backend(), kept.kernels, {weights[kKernelProjection]}));
  }

  // The candidates share out anew the probability that they had together, so a tree can still reach the other tokens,
  // and none of those can become the likeliest.
  void amend(const Drafter& drafter, const Tensor& hidden, const Tensor& anchors, const Tensor& logits) const override {
    const Tensors& weights = drafter.weights().head;
    const auto by_block = [&](const Tensor& rows) { return rows.unflatten(0, {anchors.size(0), -1}); };
    const Tensor tokens = by_block(shortlist(drafter, logits.flatten(0, 1)));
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

  // Cross-entropy among the candidates. A label that is not one of them replaces the weakest.
  std::optional<AuxiliaryLoss> score(const Drafter& drafter, const Slots& slots, const LossFunction& judge,
                                 Gradients& gradients) const override {
    const Tensors& weights = drafter.weights().head;
    const Tensor label = slots.labels.clamp_min(0).to(at::kLong).unsqueeze(1);
    const Tensor tokens = shortlist(drafter, slots.logits);
    const Tensor weakest = tokens.narrow(1, candidates_ - 1, 1);
    weakest.copy_(weakest.where((tokens == label).any(1, /*keepdim=*/true), label));
    const Tensor right = (tokens == label).to(at::kFloat);

    const Tensor projected = ops::linear(drafter.backend(), slots.hidden, {weights[kHiddenProjection]});
    const Tensor predecessor = codes(weights[kPredecessors], slots.previous);
    const Tensor successors = codes(weights[kSuccessors], tokens);
    const Tensor context = (predecessor * projected).unsqueeze(1);
    const Tensor log_probs = (slots.logits.gather(1, tokens) + (successors * context).sum(2)).log_softmax(1);

    const Tensor row_weights = judge().weights;
    const Tensor grad = log_probs.exp() - right;
    slots.logits.scatter_(1, tokens, (slots.logits.gather(1, tokens) + grad).to(slots.logits.dtype()));
    const Tensor grad_context = (successors * grad.unsqueeze(2)).sum(1);
    through_lookup(((grad * row_weights).unsqueeze(2) * context).flatten(0, 1), tokens.flatten(),
                   gradients[kSuccessors]);
    through_lookup(grad_context * projected * row_weights, slots.previous, gradients[kPredecessors]);
    return AuxiliaryLoss{.loss = -(log_probs * right).sum(1),
                     .grad_hidden = through_matrix(
                         drafter.backend(), (grad_context * predecessor).to(projected.dtype()), slots.hidden,
                         row_weights, weights[kHiddenProjection], gradients[kHiddenProjection])};
  }

 private:
  int64_t deltas(const DrafterConfig& config) const { return kSides * taps_ * (config.hidden / group_); }

  /// [rows, candidates] int64, the likeliest first.
  Tensor shortlist(const Drafter& drafter, const Tensor& logits) const {
    return ops::likeliest(drafter.backend(), logits, candidates_).tokens.to(at::kLong);
  }

  int64_t taps_;
  int64_t group_;
  int64_t rank_;
  int64_t candidates_;
};

}  // namespace

std::shared_ptr<const Variant> make_dflash2(const Config& keys) { return std::make_shared<DFlash2>(keys); }

}  // namespace blockdraft
