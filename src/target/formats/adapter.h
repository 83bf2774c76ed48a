// A LoRA adapter, merged into a target's weights as they load.
//
// python/blockdraft/adapters/ reads PEFT's config and tensor names. It leaves two files beside the base model's:
// adapter.safetensors, and adapter.json, which says what each of those tensors does.
#pragma once

#include "base/safetensors.h"

namespace blockdraft {

/// Weights go by their names in the base, less the prefix of the language model.
class Adapter {
 public:
  Adapter() = default;
  /// One that changes nothing if the folder has no adapter. Refuses a folder with one in PEFT's own files.
  explicit Adapter(const Path& folder);

  static bool is_in(const Path& folder);
  static bool updates_experts(const Path& folder);
  /// A hash of all that it changes.
  static std::string fingerprint(const Path& folder);

  /// Puts the modules that were saved whole in place of the base's. Refuses a change to a weight that the base lacks.
  void replace_saved_modules(NamedTensors& base) const;
  /// Refuses an update of the weight `name` that has another shape.
  void check_update(const std::string& name, at::IntArrayRef shape) const;

  bool updates(const std::string& name) const { return updates_.contains(name); }
  /// Adds the update of the matrix `name`, if it has one. Each sum is rounded once. Refuses an update, or a
  /// saved module, that is not finite.
  void add_update(const std::string& name, const at::Tensor& weight) const;

 private:
  /// scale * left @ right
  struct Update {
    at::Tensor left;   // [rows, rank]
    at::Tensor right;  // [rank, columns]
    double scale = 0;
  };

  std::string name_;
  NamedTensors copies_;
  std::map<std::string, Update> updates_;
  bool unties_ = false;  // the base has one table for the embedding and the head, and the adapter changes it
};

}  // namespace blockdraft
