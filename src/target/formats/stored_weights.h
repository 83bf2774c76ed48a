// A model's safetensors files, mapped and with any adapter merged, as a source of weights.
#pragma once

#include "base/safetensors.h"
#include "target/config.h"
#include "target/formats/adapter.h"
#include "target/formats/weight_source.h"

namespace blockdraft {

/// Tensors go from the page cache to the device one at a time, so the host never holds a copy of the model.
class StoredWeights final : public WeightSource {
 public:
  /// Before anything is loaded, refuses files that hold more, less or other than the whole model of `config`.
  StoredWeights(const Path& folder, const TargetConfig& config, const ops::Backend& backend);

  ops::Linear read(const std::vector<TensorSpec>& parts, Storage storage) override;

  /// Whether the embedding is also the head. As in transformers, a stored head that differs overrules the config.
  bool tied() const { return !tensors_.contains("lm_head.weight"); }

 private:
  void unstack_experts(const TargetConfig& config);
  void resolve_tie();
  void check(const TargetConfig& config) const;
  /// Returns the names of the stored tensors that make it up.
  std::vector<std::string> check_tensor(const TensorSpec& spec) const;
  std::string stored_name(const std::string& name) const;

  const ops::Backend& backend_;
  std::string folder_;
  Adapter adapter_;
  std::string prefix_;    // of the language model's tensors
  NamedTensors tensors_;  // without it
};

}  // namespace blockdraft
