// The seam at which a successor differs from DFlash. It may wrap each sublayer, and it may amend a slot's logits by the
// token before it. The base class does neither, and is DFlash itself.
#pragma once

#include <functional>
#include <optional>

#include "drafter/weights.h"
#include "ops/loss/distillation.h"

namespace blockdraft {

class Drafter;

using Tensors = std::vector<Tensor>;
using Gradients = std::vector<ops::Gradient>;

struct Parameter {
  std::string name;  // as stored
  std::vector<int64_t> shape;
  void (*initialize)(const Tensor&) = nullptr;  // if not as the matrices are
};

/// A sublayer's input, and what else the backward pass of its wrapping reads.
struct Wrapped {
  Tensor input;
  Tensor output;
  Tensor kernels;
};

/// Predicting slots, a row each.
struct Slots {
  Tensor hidden;    // [rows, H]
  Tensor previous;  // [rows] int64: the token before the label
  Tensor labels;    // [rows] int32, negative where there is none
  Tensor logits;    // [rows, V], of the target's head
};

struct LossOutput {
  Tensor weights;  // [rows, 1] fp32, 0 where there is no label
  Tensor overlap;  // [rows] fp32, of the drafter's distribution and the target's
};

/// Applies the run's loss to the slots' logits as they stand, and overwrites them with their gradient.
using LossFunction = std::function<LossOutput()>;

/// A variant's own loss, which the caller weights.
struct AuxiliaryLoss {
  Tensor loss;         // [rows] fp32
  Tensor grad_hidden;  // [rows, H], besides what flows through the logits
};

/// What a variant adds to the cost of training.
struct Overhead {
  int64_t looked_up = 0;         // parameters that enter no product
  int64_t kept_per_slot = 0;     // elements, in each layer
  int64_t passing_per_slot = 0;  // elements
  int64_t bytes_per_logit_row = 0;
};

class Variant {
 public:
  virtual ~Variant() = default;

  /// As `--arch` and the speculators layout spell it.
  virtual std::string name() const { return "dflash"; }
  /// What a config's "architectures" may hold. The first is written.
  virtual std::vector<std::string> architectures() const { return {"DFlashDraftModel", "DFlashSpeculator"}; }
  /// Its own keys of a config.
  virtual Json keys() const { return Json::object(); }
  virtual void check(const DrafterConfig& /*config*/, const std::string& /*drafter*/) const {}
  virtual Overhead overhead(const DrafterConfig& /*config*/) const { return {}; }

  /// Whether slot k predicts the token after its own position, so that the anchor's slot predicts too.
  virtual bool shifted() const { return false; }
  /// Whether it starts out drafting as the DFlash drafter that has its other weights.
  virtual bool extends_dflash() const { return true; }
  /// Whether it needs the target's distribution, whatever the run's loss.
  virtual bool needs_teacher() const { return false; }

  /// The functions below get their weights and gradients in the order of these. `sublayer` is "attention" or "mlp".
  virtual std::vector<Parameter> around(const DrafterConfig& /*config*/, const std::string& /*sublayer*/) const {
    return {};
  }
  virtual std::vector<Parameter> head(const DrafterConfig& /*config*/) const { return {}; }

  // Before and after a sublayer. The backward passes run in the other order, and may overwrite what was kept.
  virtual Wrapped enter(const Drafter& /*drafter*/, const Tensors& /*weights*/, const Tensor& normed) const {
    return {.input = normed};
  }
  virtual Tensor leave(const Drafter& /*drafter*/, const Tensors& /*weights*/, Wrapped& /*kept*/,
                       const Tensor& output) const {
    return output;
  }
  virtual Tensor leave_backward(const Drafter& /*drafter*/, const Tensors& /*weights*/, const Wrapped& /*kept*/,
                                const Tensor& grad, Gradients& /*gradients*/) const {
    return grad;
  }
  virtual Tensor enter_backward(const Drafter& /*drafter*/, const Tensors& /*weights*/, const Wrapped& /*kept*/,
                                const Tensor& /*normed*/, const Tensor& grad, Gradients& /*gradients*/) const {
    return grad;
  }

  /// Drafts from left to right, and leaves in logits [S, drafts, V] those of each position given the likeliest token
  /// before it. hidden is [S * drafts, H], and anchors [S] int32.
  virtual void amend(const Drafter& /*drafter*/, const Tensor& /*hidden*/, const Tensor& /*anchors*/,
                     const Tensor& /*logits*/) const {}
  /// Trains a head, if there is one. Calls `judge` once, and leaves in the logits the gradient of each row's whole
  /// loss.
  virtual std::optional<AuxiliaryLoss> score(const Drafter& /*drafter*/, const Slots& /*slots*/, const LossFunction& judge,
                                         Gradients& /*gradients*/) const {
    judge();
    return {};
  }
};

/// Sizes that `keys` lacks are the published ones. Null for an unknown name.
std::shared_ptr<const Variant> make_variant(const std::string& name, const Config& keys);
/// The name of the variant that a config's "architectures" means; "dflash" if none does.
std::string variant_named_by(const std::vector<std::string>& architectures);

// What the heads' backward passes share. `weights` are a verdict's.

/// For out = input matrix^T: contributes the weighted gradient of the matrix, and returns each row's own of the input.
Tensor through_matrix(const ops::Backend& backend, const Tensor& grad_out, const Tensor& input, const Tensor& weights,
                      const Tensor& matrix, ops::Gradient& gradient);
/// Contributes grad_rows [n, width] fp32 to the rows ids [n] int64 of a table, in a fixed order.
void through_lookup(const Tensor& grad_rows, const Tensor& ids, ops::Gradient& gradient);

}  // namespace blockdraft
