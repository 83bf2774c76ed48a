// What a variant computes beyond DFlash. It may add work before and after each sublayer, and a head that adjusts a
// slot's logits by the token before it. The base class does neither, and is DFlash itself.
#pragma once

#include <functional>
#include <optional>

#include "drafter/variants/spec.h"
#include "drafter/weights.h"
#include "ops/loss/candidates.h"

namespace blockdraft {

class Drafter;

using Tensors = std::vector<Tensor>;
using Gradients = std::vector<ops::Gradient>;

struct Parameter {
  std::string name;  // as stored
  std::vector<int64_t> shape;
  void (*initialize)(const Tensor&) = nullptr;  // null keeps the normal distribution of the backbone's matrices
};

struct SublayerActivations {
  Tensor input;   // [slots, H]: what the attention or the MLP reads. It is not kept
  Tensors saved;  // whatever the variant keeps for its backward pass
};

/// What a variant's head reads in training. Each row is one slot that predicts a token.
struct HeadInputs {
  Tensor hidden;    // [rows, H]
  Tensor previous;  // [rows] int32: the token before the label
  Tensor labels;    // [rows] int32, negative where there is none
  Tensor logits;    // [rows, V], of the target's head; only for a variant that `reads_logits`
};

struct LossOutput {
  Tensor weights;                   // [rows, 1] fp32: each row's weight in the loss, 0 where there is no label
  Tensor overlap;                   // [rows] fp32: sum min(p, q) of the drafter's distribution and the target's
  ops::CandidateLogits candidates;  // as many as the variant's `candidates`, the label among them
};

/// Computes the run's loss. It overwrites `HeadInputs::logits` with the gradient of each row's loss.
using LossFunction = std::function<LossOutput()>;

/// A variant's own loss. The caller adds it to the run's loss, and then weights each row.
struct AuxiliaryLoss {
  Tensor loss;         // [rows] fp32
  Tensor grad_hidden;  // [rows, H], besides what flows through `HeadInputs::logits`
};

/// What a variant adds to the cost of training.
struct VariantCost {
  int64_t lookup_parameters = 0;   // those of embedding tables, which enter no GEMM
  int64_t saved_per_slot = 0;      // elements that each layer keeps for the backward pass
  int64_t temporary_per_slot = 0;  // elements that exist during one layer's backward pass
  int64_t bytes_per_logit_row = 0;
};

class Variant {
 public:
  /// Reads the spec's `size_keys` and the shift from `keys`. The spec must outlive the variant.
  Variant(const VariantSpec& spec, const Config& keys);
  virtual ~Variant() = default;

  const VariantSpec& spec() const { return spec_; }
  const std::string& name() const { return spec_.name; }
  bool shifted() const { return shifted_; }
  bool needs_teacher() const { return spec_.needs_teacher; }
  /// The spec's keys of config.json, with this drafter's values.
  const Json& keys() const { return keys_; }

  /// Refuses sizes that cannot be computed. `drafter` says which drafter in messages.
  virtual void check(const DrafterConfig& /*config*/, const std::string& /*drafter*/) const {}
  virtual VariantCost cost(const DrafterConfig& /*config*/) const { return {}; }

  // The functions below get their weights and gradients in the order of these two lists.
  /// `sublayer` is "attention" or "mlp".
  virtual std::vector<Parameter> sublayer_parameters(const DrafterConfig& /*config*/,
                                                     const std::string& /*sublayer*/) const {
    return {};
  }
  virtual std::vector<Parameter> head_parameters(const DrafterConfig& /*config*/) const { return {}; }

  /// Whether `pre_sublayer` does any work. If not, the norm may write its result only in FP8, and `normed` is then
  /// undefined.
  virtual bool has_pre_sublayer() const { return false; }
  /// Runs between a sublayer's norm and the sublayer.
  virtual SublayerActivations pre_sublayer(const Drafter& /*drafter*/, const Tensors& /*weights*/,
                                           const Tensor& normed) const {
    return {.input = normed};
  }
  /// Runs between a sublayer and the residual addition.
  virtual Tensor post_sublayer(const Drafter& /*drafter*/, const Tensors& /*weights*/, SublayerActivations& /*kept*/,
                               const Tensor& output) const {
    return output;
  }
  // Their backward passes, which run in this order and may overwrite the saved tensors.
  virtual Tensor post_sublayer_backward(const Drafter& /*drafter*/, const Tensors& /*weights*/,
                                        const SublayerActivations& /*kept*/, const Tensor& grad,
                                        Gradients& /*gradients*/) const {
    return grad;
  }
  virtual Tensor pre_sublayer_backward(const Drafter& /*drafter*/, const Tensors& /*weights*/,
                                       const SublayerActivations& /*kept*/, const Tensor& /*normed*/,
                                       const Tensor& grad, Gradients& /*gradients*/) const {
    return grad;
  }

  /// The head in drafting. Adjusts logits [blocks, drafts, V] in place from left to right, each slot's by the likeliest
  /// token of the slot before it. hidden is [blocks * drafts, H], and anchors [blocks] int32 holds their tokens.
  virtual void adjust_logits(const Drafter& /*drafter*/, const Tensor& /*hidden*/, const Tensor& /*anchors*/,
                             const Tensor& /*logits*/) const {}
  /// The head in training. Calls `compute_loss` once, and contributes to the head's `gradients`.
  virtual std::optional<AuxiliaryLoss> head_forward_backward(const Drafter& /*drafter*/, const HeadInputs& /*inputs*/,
                                                             const LossFunction& compute_loss,
                                                             Gradients& /*gradients*/) const {
    compute_loss();
    return {};
  }
  /// Whether the head in training reads or changes whole rows of logits, which rules out the fused cross-entropy.
  virtual bool reads_logits() const { return false; }
  /// How many of each row's likeliest tokens the head in training reads.
  virtual int64_t candidates() const { return 0; }

 protected:
  /// The value of one of the spec's `size_keys`.
  int64_t size(const std::string& key) const { return keys_.at(key).get<int64_t>(); }

 private:
  const VariantSpec& spec_;
  Json keys_;
  bool shifted_;
};

}  // namespace blockdraft
