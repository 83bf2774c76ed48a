// The speculators layout's config.json: the drafter's own keys, with a transformers config under
// "transformer_layer_config".
#pragma once

#include "base/json.h"
#include "drafter/config.h"

namespace blockdraft {

/// How this layout names the target, from which speculators and vLLM load the embedding and the head.
struct Verifier {
  std::string name;                    // a Hub id or an absolute path
  Json architectures = Json::array();  // of the target's config.json

  static Verifier read(std::string name, const Path& target_folder);
};

bool is_speculators(const Config& file);
Config speculators_backbone(const Config& file);

DrafterConfig read_speculators_config(const Config& file);
/// The layout cannot express every drafter, such as one with causal full layers. `export` refuses those.
Json speculators_config(const DrafterConfig& config, const TargetInfo& target, const Verifier& verifier);

}  // namespace blockdraft
