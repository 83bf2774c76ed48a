#include "drafter/variants/spec.h"

#include <algorithm>
#include <array>

#include "drafter/variants/dflash.h"
#include "drafter/variants/dflash2.h"
#include "drafter/variants/dspark.h"

namespace blockdraft {
namespace {

auto registry() { return std::array{&dflash_spec(), &dflash2_spec(), &dspark_spec()}; }

}  // namespace

bool VariantSpec::has_architecture(const std::string& architecture) const {
  return architecture == zlab_architecture || architecture == speculators_architecture ||
         std::ranges::count(other_architectures, architecture) > 0;
}

std::vector<std::string> variant_names() {
  std::vector<std::string> names;
  for (const VariantSpec* spec : registry()) names.push_back(spec->name);
  return names;
}

const VariantSpec* find_variant(const std::string& name) {
  for (const VariantSpec* spec : registry()) {
    if (spec->name == name) return spec;
  }
  return nullptr;
}

const VariantSpec* find_successor(const std::vector<std::string>& architectures) {
  for (const VariantSpec* spec : registry()) {
    const auto is_its_own = [&](const std::string& architecture) { return spec->has_architecture(architecture); };
    if (spec != &dflash_spec() && std::ranges::any_of(architectures, is_its_own)) return spec;
  }
  return nullptr;
}

std::shared_ptr<const Variant> make_variant(const std::string& name, const Config& keys) {
  const VariantSpec* spec = find_variant(name);
  return spec != nullptr ? spec->make(*spec, keys) : nullptr;
}

}  // namespace blockdraft
