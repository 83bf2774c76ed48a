// The registry of variants, and each variant's record against what it computes and stores.
#include <gtest/gtest.h>

#include "drafter/io/ambiguities.h"
#include "drafter/io/layout.h"
#include "drafter/variants/variant.h"
#include "train/config/settings.h"

namespace blockdraft::testing {
namespace {

const TargetInfo kTarget{.vocabulary = 64, .hidden = 32, .layers = 6};

DrafterConfig drafter_of(const std::string& variant) {
  return {.hidden = 32,
          .mlp_width = 48,
          .heads = 2,
          .kv_heads = 1,
          .head_size = 16,
          .block_size = 6,
          .vocabulary = 64,
          .target_layers = 6,
          .max_positions = 512,
          .mask_token = 63,
          .norm_eps = 1e-5,
          .rope_theta = 5e5,
          .taps = {0, 3},
          .layers = {{.window = 12}, {}},
          .variant = make_variant(variant, {{{"selector_rank", 8}, {"markov_rank", 4}}, "test"})};
}

TEST(Variants, AreExactlyTheChoicesOfArch) {
  for (const std::string& name : variant_names()) EXPECT_NO_THROW(TrainSettings{.arch = name}.validate());
  try {
    TrainSettings{.arch = "eagle3"}.validate();
    ADD_FAILURE() << "an unknown --arch was accepted";
  } catch (const UserError& refusal) {
    EXPECT_EQ(refusal.what(), concat("--arch must be one of ", join(variant_names()), ", not \"eagle3\"."));
  }
  EXPECT_EQ(find_variant("eagle3"), nullptr);
}

TEST(Variants, ReadBackFromBothLayoutsWithNothingLeftOpen) {
  for (const std::string& name : variant_names()) {
    SCOPED_TRACE(name);
    const DrafterConfig written = drafter_of(name);
    const Config zlab(zlab_config(written, kTarget), "z-lab");
    const Config speculators(speculators_config(written, kTarget, {.name = "some/target"}), "speculators");
    for (const DrafterConfig& read : {read_zlab_config(zlab, kTarget), read_speculators_config(speculators)}) {
      EXPECT_EQ(served_settings(read), served_settings(written));
      EXPECT_EQ(read.variant->keys(), written.variant->keys());
      EXPECT_EQ(bucket_sizes(read), bucket_sizes(written));
    }
    for (const Ambiguities& found : {find_ambiguities(zlab), find_ambiguities(speculators)}) {
      EXPECT_TRUE(found.contradictions.empty());
      EXPECT_FALSE(found.lacks_rope_theta || found.lacks_block_size || found.lacks_taps || found.has_mrope_section);
    }
  }
}

TEST(Variants, HaveAGgufNameForEachParameterAndAValueForEachGgufKey) {
  for (const std::string& name : variant_names()) {
    const DrafterConfig config = drafter_of(name);
    const Variant& variant = *config.variant;
    for (const auto& parameters : {variant.sublayer_parameters(config, "attention"),
                                   variant.sublayer_parameters(config, "mlp"), variant.head_parameters(config)}) {
      for (const Parameter& parameter : parameters) {
        const bool has_suffix = parameter.name.ends_with(".weight") || parameter.name.ends_with(".bias");
        const std::string owner = has_suffix ? parameter.name.substr(0, parameter.name.rfind('.')) : parameter.name;
        EXPECT_TRUE(variant.spec().gguf_tensors.contains(owner)) << name << ": " << parameter.name;
      }
    }
    for (const auto& [key, config_key] : variant.spec().gguf_keys) {
      EXPECT_TRUE(variant.keys().contains(config_key)) << name << ": " << key;
    }
  }
}

}  // namespace
}  // namespace blockdraft::testing
