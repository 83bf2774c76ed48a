#include "drafter/variants/dflash.h"

#include "drafter/variants/variant.h"

namespace blockdraft {

const VariantSpec& dflash_spec() {
  static const VariantSpec spec{
      .name = "dflash",
      .title = "DFlash",
      .make = construct_variant<Variant>,
      .zlab_architecture = "DFlashDraftModel",
      .speculators_architecture = "DFlashDraftModel",
      .other_architectures = {"DFlashSpeculator", "Qwen3DFlashDraftModel", "MuseGlimmerAssistantModel"},
      .engine_method = "dflash",
  };
  return spec;
}

std::shared_ptr<const Variant> plain_dflash() {
  return std::make_shared<Variant>(dflash_spec(), Config(Json::object(), dflash_spec().title));
}

}  // namespace blockdraft
