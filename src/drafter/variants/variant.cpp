#include "drafter/variants/variant.h"

namespace blockdraft {

Variant::Variant(const VariantSpec& spec, const Config& keys) : spec_(spec), keys_(spec.fixed_keys) {
  for (const auto& [key, published] : spec.size_keys) keys_[key] = keys.size(key, published);
}

}  // namespace blockdraft
