// What a drafter's config.json leaves open. The readers settle each point one way, and an engine may settle it another.
#pragma once

#include <string>
#include <vector>

#include "base/json.h"

namespace blockdraft {

/// Two spellings of one setting, with different values.
struct Contradiction {
  std::string key;
  Json value;
  std::string other_key;
  Json other_value;
};

struct Ambiguities {
  std::vector<Contradiction> contradictions;
  bool lacks_rope_theta = false;
  bool lacks_block_size = false;
  bool lacks_taps = false;
  bool has_mrope_section = false;  // copied from a multimodal target, and ignored here
};

/// For a config of either layout that `read_drafter_config` accepts.
Ambiguities find_ambiguities(const Config& file);

}  // namespace blockdraft
