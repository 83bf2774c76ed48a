// A model's safetensors files, mapped and with any adapter merged, as a source of weights.
#pragma once

#include "target/config.h"
#include "target/formats/adapter.h"
#include "target/formats/stored_tensors.h"
#include "target/formats/weight_source.h"

namespace blockdraft {

/// Tensors go from the page cache to the device one at a time, so the host never holds a copy of the model.
class StoredWeights final : public WeightSource {
 public:
  /// Before anything is loaded, refuses files that hold more, less or other than the whole model of `config`.
  StoredWeights(const Path& folder, const TargetConfig& config, const ops::Backend& backend);
  /// The same for a module of one layer beside the model, which no adapter changes. `tensors` are the module's, by
  /// their names without `prefix`, and `expected` lists what it reads.
  StoredWeights(const Path& folder, NamedTensors tensors, const std::string& prefix, const Inventory& expected,
                const TargetConfig& config, const ops::Backend& backend);

  ops::Linear read(const std::vector<TensorSpec>& parts, Storage storage) override;
  at::TensorOptions options() const override { return backend_.tensor_options(); }

  /// Whether the embedding is also the head. As in transformers, a stored head that differs overrules the config.
  bool tied() const { return !weights_.contains("lm_head.weight"); }

 private:
  void take(const Path& folder, NamedTensors tensors, const std::string& prefix, const Inventory& expected,
            const TargetConfig& config);

  const ops::Backend& backend_;
  Adapter adapter_;
  bool keeps_fp8_ = false;                       // whether matrices in blocks of FP8 are to stay so where they can
  std::map<std::string, StoredTensor> weights_;  // by their names without the prefix of the language model
};

}  // namespace blockdraft
