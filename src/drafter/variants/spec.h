// The facts about each variant of the drafter, and the registry of variants. The layouts, `export`, `check` and the
// model card read these records and never test a name.
//
// To add a variant: write its `Variant` and its record in one file of this folder, list the record in spec.cpp, and
// add its name to the choices of --arch in python/blockdraft/settings/training.py.
#pragma once

#include <map>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "base/json.h"

namespace blockdraft {

class Variant;

struct VariantSpec {
  std::string name;   // as --arch and the speculators layout spell it
  std::string title;  // as prose spells it
  std::shared_ptr<const Variant> (*make)(const VariantSpec& spec, const Config& keys) = nullptr;

  /// Whether slot k predicts the token after its own position, so that the anchor's slot predicts too. A drafter
  /// may turn this off, with "sample_from_anchor".
  bool shifted = false;
  /// Whether training needs the target's distribution, whatever the run's loss.
  bool needs_teacher = false;

  /// Its keys of config.json that give a size, each with the size of the published drafters.
  std::vector<std::pair<std::string, int64_t>> size_keys;
  /// Its other keys, each with the one value that is implemented.
  Json fixed_keys = Json::object();

  // Entries of "architectures": the one written in each layout, and others that are read too.
  std::string zlab_architecture;
  std::string speculators_architecture;
  std::vector<std::string> other_architectures;
  /// What the speculators layout means where "sliding_window_non_causal" is absent.
  bool speculators_non_causal = false;

  /// The method of speculative decoding under which vLLM, SGLang and llama.cpp serve it.
  std::string engine_method;
  /// Whether those engines read its speculators layout as they read a z-lab one, from "transformer_layer_config".
  bool engines_unwrap_speculators = false;

  /// Its GGUF keys, without the prefix "dflash.", each with the key of config.json that holds the value.
  std::vector<std::pair<std::string, std::string>> gguf_keys;
  /// The GGUF name of each of its modules, both without the layer's prefix and without ".weight" or ".bias".
  std::map<std::string, std::string> gguf_tensors;

  bool has_architecture(const std::string& architecture) const;
};

/// For `VariantSpec::make`.
template <class Implementation>
std::shared_ptr<const Variant> construct_variant(const VariantSpec& spec, const Config& keys) {
  return std::make_shared<Implementation>(spec, keys);
}

std::vector<std::string> variant_names();
/// Null for an unknown name.
const VariantSpec* find_variant(const std::string& name);
/// The variant other than plain DFlash that a config's "architectures" names, or null.
const VariantSpec* find_successor(const std::vector<std::string>& architectures);

/// Sizes that `keys` lacks are the published ones. Null for an unknown name.
std::shared_ptr<const Variant> make_variant(const std::string& name, const Config& keys);

}  // namespace blockdraft
