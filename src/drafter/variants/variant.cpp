#include "drafter/variants/variant.h"

namespace blockdraft {

Variant::Variant(const VariantSpec& spec, const Config& keys)
    : spec_(spec), keys_(spec.fixed_keys), shifted_(spec.shifted && keys.get("sample_from_anchor", true)) {
  if (spec.shifted) keys_["sample_from_anchor"] = shifted_;
  for (const auto& [key, published] : spec.size_keys) keys_[key] = keys.size(key, published);
}

}  // namespace blockdraft
