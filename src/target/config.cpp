#include "target/config.h"

#include "target/families/family.h"
#include "target/families/keys.h"
#include "target/formats/adapter.h"
#include "target/formats/quantisation.h"
#include "target/named_tokens.h"

namespace blockdraft {
namespace {

constexpr int64_t kMaxLayers = 1024;

/// The language model's keys, with the family's defaults filled in.
Config text_config(const Config& config, const Family& family) {
  const Config text = family.multimodal && config.has("text_config") ? config.section("text_config") : config;
  Json values = Json::parse(family.defaults);
  for (const auto& [key, value] : text.values().items()) {
    if (!value.is_null() || !values[key].is_object()) values[key] = value;  // a null section means the default one
  }
  return {std::move(values), text.origin()};
}

/// The keys that every family spells alike.
TargetInfo read_sizes(const Config& text) {
  TargetInfo info{.vocabulary = text.size("vocab_size"),
                  .hidden = text.size("hidden_size"),
                  .layers = size_up_to(kMaxLayers, text, "num_hidden_layers"),
                  .heads = size_up_to(kMaxHeads, text, "num_attention_heads"),
                  .max_positions = text.size("max_position_embeddings", 32768),
                  .norm_eps = text.get("rms_norm_eps", 1e-6),
                  .tied_embeddings = text.get("tie_word_embeddings", false)};
  require(info.norm_eps >= 0, text.origin(), ": \"rms_norm_eps\" cannot be negative.");
  info.kv_heads = text.size("num_key_value_heads", info.heads);
  require(info.heads % info.kv_heads == 0, text.origin(), ": \"num_attention_heads\" (", info.heads,
          ") must be a multiple of \"num_key_value_heads\" (", info.kv_heads, ").");
  info.head_size = size_up_to(kMaxHeads, text, "head_dim", info.hidden / info.heads);
  return info;
}

bool slides(const LayerSpec& spec) {
  const auto* attention = std::get_if<AttentionSpec>(&spec.mixer);
  return attention != nullptr && attention->window > 0;
}

}  // namespace

int64_t TargetConfig::index_in_kind(int64_t layer) const {
  const auto kind_of = [](const LayerSpec& spec) { return std::pair(spec.mixer.index(), slides(spec)); };
  return std::ranges::count(std::span(layer_specs).first(layer), kind_of(layer_specs[layer]), kind_of);
}

KvGroup TargetConfig::kv_group(bool sliding) const {
  KvGroup group;
  for (const LayerSpec& spec : layer_specs) {
    const auto* attention = std::get_if<AttentionSpec>(&spec.mixer);
    if (attention == nullptr || slides(spec) != sliding) continue;
    group = {group.layers + 1, attention->kv_heads, attention->head_size, attention->window};
  }
  return group;
}

ops::DeltaShape TargetConfig::delta_shape() const {
  for (const LayerSpec& spec : layer_specs) {
    if (const auto* delta_net = std::get_if<DeltaNetSpec>(&spec.mixer)) return delta_net->shape;
  }
  return {};
}

TargetConfig TargetConfig::parse(const Config& config) {
  require(!config.has("dflash_config") && !config.has("speculators_model_type"), config.origin(),
          " is that of a drafter. --target names the model that it drafts for.");
  const Family& family = family_of(config);
  const Config text = text_config(config, family);
  expect_one_of(text, "is_causal", {true});
  if (!family.reads_per_layer_config) expect_one_of(text, "per_layer_config", {Json::object()});

  TargetConfig target{read_sizes(text)};
  target.family = family.name;
  target.tied_embeddings = config.get("tie_word_embeddings", false) || target.tied_embeddings;
  target.stored_as = stored_encoding(config);
  target.packed_expert_bytes = four_bit_bytes(config);
  target.weight_map = family.weights;
  family.describe(text, target);
  target.rope_theta = target.rotaries.front().theta;
  target.rope_scaling = target.rotaries.front().scaling;
  target.hybrid = target.layers_with<AttentionSpec>() < target.layers;
  collect_tokens(text, target);
  collect_tokens(config, target);
  return target;
}

TargetConfig TargetConfig::read(const Path& folder) {
  TargetConfig config = parse(Config::read(folder / "config.json"));
  const Path generation = folder / "generation_config.json";
  if (std::filesystem::exists(generation)) collect_tokens(Config::read(generation), config);
  if (Adapter::is_in(folder)) {  // merging dequantises a matrix
    config.stored_as = ops::WeightFormat::kDense;
    if (Adapter::updates_experts(folder)) config.packed_expert_bytes = 0;
  }
  return config;
}

}  // namespace blockdraft
