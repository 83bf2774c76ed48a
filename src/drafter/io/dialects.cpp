#include "drafter/io/dialects.h"

#include <algorithm>
#include <array>

#include "drafter/io/backbone.h"
#include "drafter/io/speculators.h"
#include "drafter/variants/dflash.h"
#include "drafter/variants/dspark.h"

namespace blockdraft::io {
namespace {

constexpr const char* kOwnKeys = "dflash_config";

/// What transformers assumes for the keys that the config of Meta's drafter leaves out.
constexpr const char* kMuseGlimmer = R"({
  "hidden_size": 6656, "intermediate_size": 19968, "num_hidden_layers": 5, "num_attention_heads": 32,
  "num_key_value_heads": 8, "rms_norm_eps": 1e-5, "max_position_embeddings": 131072, "sliding_window": 2048,
  "block_size": 16, "mask_token_id": 201818, "target_layer_ids": [1, 13, 25, 37, 49], "dflash_config": {}
})";
constexpr double kMuseGlimmerTheta = 5e5;

using Renaming = std::pair<std::string_view, std::string_view>;
constexpr auto kModules = std::to_array<Renaming>({{"encoder.fc.", "fc."},  // Meta's
                                                   {"encoder.output_norm_enc.", "hidden_norm."},
                                                   {"markov_w1.", "markov_head.markov_w1."},  // ModelOpt's
                                                   {"markov_w2.", "markov_head.markov_w2."},
                                                   {"confidence_proj.", "confidence_head.proj."}});

Json all_sliding(const Config& file) {
  return std::vector<std::string>(std::min(file.size("num_hidden_layers"), kMaxLayers), kSliding);
}

/// A Qwen3 stack under another name, whose layers slide and are bidirectional.
Json from_meta(const Config& file) {
  Json keys = Json::parse(kMuseGlimmer);
  for (const auto& item : file.values().items()) {
    if (!item.value().is_null()) keys[item.key()] = item.value();
  }
  keys.update({{"model_type", "qwen3"}, {"use_sliding_window", true}});
  if (!file.has("layer_types")) keys["layer_types"] = all_sliding({keys, file.origin()});
  if (!file.has("rope_theta") && !rope_section(file).has("rope_theta")) keys["rope_theta"] = kMuseGlimmerTheta;
  if (!file.has("is_causal") && !file.section(kOwnKeys).has("causal")) keys["is_causal"] = false;
  return keys;
}

/// ModelOpt's "use_swa" gives every layer the window, unless "layer_types" names some that slide.
Json with_window_spelled_out(const Config& file) {
  Json keys = file.values();
  const Config own = file.section(kOwnKeys);
  keys[kOwnKeys].erase("use_swa");
  keys["use_sliding_window"] = true;
  if (!file.has("sliding_window")) keys["sliding_window"] = own.size("swa_window_size");
  if (std::ranges::count(file.get<std::vector<std::string>>("layer_types", {}), kSliding) > 0) return keys;
  keys["layer_types"] = all_sliding(file);
  if (!own.has("causal")) keys[kOwnKeys]["causal"] = false;
  return keys;
}

/// ModelOpt names DSpark only as the projector of a DFlash drafter.
bool is_dspark(const Config& file) {
  const auto architectures = file.get<std::vector<std::string>>("architectures", {});
  return is_speculators(file) ? file.get("speculators_model_type", Json()) == dspark_spec().name
                              : find_successor(architectures) == &dspark_spec() ||
                                    file.section(kOwnKeys).get("projector_type", Json()) == dspark_spec().name;
}

/// Removes what DSpark implies, and the keys about its confidence head, which its tensors show.
void drop_dspark_keys(Json& keys) {
  const Json implied = {{"projector_type", dspark_spec().name}, {"shift_label", true}, {"attention_mode", "mha"}};
  for (const auto& [key, value] : implied.items()) {
    if (keys.value(key, Json()) == value) keys.erase(key);
  }
  for (const char* key : {"enable_confidence_head", "confidence_head_with_markov"}) keys.erase(key);
}

Json as_dspark(const Config& file) {
  Json keys = file.values();
  drop_dspark_keys(keys);
  if (is_speculators(file)) return keys;
  if (file.has(kOwnKeys)) drop_dspark_keys(keys[kOwnKeys] = file.section(kOwnKeys).values());
  if (!file.has("architectures") || keys["architectures"] == Json::array({dflash_spec().zlab_architecture})) {
    keys["architectures"] = Json::array({dspark_spec().zlab_architecture});
  }
  // NeMo copies the target's config, and builds dense layers from it.
  if (keys.value("model_type", Json()) == "qwen3_moe") keys["model_type"] = "qwen3";
  return keys;
}

}  // namespace

Config read_config_file(const Path& folder) {
  Config file = Config::read(folder / "config.json");
  if (file.get("model_type", Json()) == "muse_glimmer_assistant") file = {from_meta(file), file.origin()};
  if (!is_speculators(file) && file.section(kOwnKeys).get("use_swa", false)) {
    file = {with_window_spelled_out(file), file.origin()};
  }
  return is_dspark(file) ? Config(as_dspark(file), file.origin()) : file;
}

NamedTensors read_tensor_files(const Path& folder) {
  NamedTensors tensors;
  for (const auto& [stored, tensor] : read_model_tensors(folder)) {
    std::string name = stored;
    for (const auto& [theirs, ours] : kModules) {
      if (name.starts_with(theirs)) name.replace(0, theirs.size(), ours);
    }
    require(tensors.emplace(name, tensor).second, "The drafter ", folder.string(), " holds ", name,
            " under two names. Save it again.");
  }
  return tensors;
}

}  // namespace blockdraft::io
