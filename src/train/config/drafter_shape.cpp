#include "train/config/drafter_shape.h"

#include <algorithm>
#include <bit>

#include "drafter/io/layout.h"
#include "drafter/variants/variant.h"

namespace blockdraft {
namespace {

constexpr int64_t kHybridWindow = 2048;
constexpr int64_t kWidestHead = 128;

/// Without a tokenizer to ask: vocabularies end in rows that are reserved or padding.
int32_t last_unnamed_token(const TargetInfo& target) {
  auto token = static_cast<int32_t>(target.vocabulary - 1);
  while (token > 0 && std::ranges::count(target.named_tokens, token) > 0) --token;
  return token;
}

/// The shape of the published drafters, scaled to the target.
DrafterConfig fresh_drafter(const TrainSettings& settings, const TargetInfo& target) {
  const int64_t layers = settings.layers.value_or(TrainSettings::kDefaultLayers);
  DrafterConfig drafter{.hidden = target.hidden,
                        .mlp_width = settings.mlp_width.value_or(target.mlp_width),
                        .heads = target.heads,
                        .kv_heads = target.kv_heads,
                        .head_size = target.head_size,
                        .block_size = TrainSettings::kDefaultBlockSize,
                        .vocabulary = target.vocabulary,
                        .target_layers = target.layers,
                        .max_positions = target.max_positions,
                        .mask_token = last_unnamed_token(target),
                        .norm_eps = target.norm_eps,
                        .rope_theta = target.rope_theta,
                        .taps = settings.taps.value_or(default_taps(target.layers, layers)),
                        .layers = std::vector<ops::Visibility>(layers)};
  if (target.head_size > kWidestHead) {
    drafter.head_size = kWidestHead;
    drafter.kv_heads = std::clamp<int64_t>(target.hidden / kWidestHead / 4, 1, 8);
    drafter.heads = 4 * drafter.kv_heads;
  }
  for (int64_t layer = 0; target.hybrid && layer + 1 < layers; ++layer) drafter.layers[layer].window = kHybridWindow;
  return drafter;
}

DrafterConfig initial_drafter(const TrainSettings& settings, const TargetInfo& target) {
  DrafterConfig drafter = read_initial_config(*settings.init, target);
  const auto require_kept = [&](const char* name, const auto& given, const auto& own) {
    require(!given || *given == own, flag_of(name), " cannot change the drafter of --init, which has ",
            Json(own).dump(), ".");
  };
  require_kept("layers", settings.layers, std::ssize(drafter.layers));
  require_kept("taps", settings.taps, drafter.taps);
  require_kept("mlp_width", settings.mlp_width, drafter.mlp_width);
  drafter.scales = {.embedding = drafter.scales.embedding};  // see read_initial_weights
  return drafter;
}

void set_variant(DrafterConfig& drafter, const TrainSettings& settings) {
  const std::string own = drafter.variant->name();
  if (settings.arch.value_or(own) == own) return;
  const Json keys = {{"sample_from_anchor", !settings.init}};  // the slots of a DFlash drafter keep their meaning
  drafter.variant = make_variant(*settings.arch, {keys, "--arch"});
  require(!settings.init || own == plain_dflash()->name(), "--arch ", *settings.arch, " cannot start from the ", own,
          " drafter of --init. Leave out one of the two.");
  require(!drafter.variant->spec().shifted || drafter.scales.embedding == 1, "--arch ", *settings.arch,
          " cannot start from a drafter with an input_embedding_scale, since no engine would apply it.");
}

/// YaRN reaches from the length that the drafter knows to the target's whole context, since vLLM would serve no longer
/// a context than it reaches. A drafter that has YaRN keeps its own.
void set_rope_scaling(DrafterConfig& drafter, const TrainSettings& settings, const TargetInfo& target) {
  if (settings.rope_scaling == "keep") return;
  if (settings.rope_scaling == "yarn" && drafter.rope_scaling.type == RopeScaling::kYarn) return;
  drafter.max_positions = target.max_positions;
  drafter.rope_scaling = settings.rope_scaling == "target" ? target.rope_scaling : RopeScaling();
  const int64_t known = drafter.trained_length > 0 ? drafter.trained_length : settings.batch_tokens;
  const auto length = static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(known)));  // for an exact factor
  if (settings.rope_scaling == "yarn" && length < target.max_positions) {
    const double factor = static_cast<double>(target.max_positions) / static_cast<double>(length);
    drafter.rope_scaling = RopeScaling::yarn(factor, length);
  }
}

int64_t window_of(const DrafterConfig& drafter) {
  return std::ranges::max(drafter.layers, {}, &ops::Visibility::window).window;
}

std::vector<int64_t> full_layers_of(const DrafterConfig& drafter) {
  std::vector<int64_t> full;
  for (int64_t layer = 0; layer < std::ssize(drafter.layers); ++layer) {
    if (drafter.layers[layer].window == 0) full.push_back(layer);
  }
  return full;
}

std::string causality_of(const DrafterConfig& drafter) {
  const auto causal = std::ranges::count_if(drafter.layers, &ops::Visibility::causal);
  if (causal == 0) return "none";
  return causal == std::ssize(drafter.layers) ? "all" : "sliding";
}

void set_visibility(DrafterConfig& drafter, const TrainSettings& settings) {
  const int64_t layers = std::ssize(drafter.layers);
  const int64_t window = settings.window.value_or(window_of(drafter));
  const std::string causal = settings.causal.value_or(causality_of(drafter));
  const std::vector<int64_t> full =
      settings.full_layers.value_or(window_of(drafter) > 0 ? full_layers_of(drafter) : std::vector{layers - 1});
  for (const int64_t layer : full) {
    require(layer < layers, "--full-layers names layer ", layer, ", but the drafter's are 0 to ", layers - 1, ".");
  }
  for (int64_t layer = 0; layer < layers; ++layer) {
    const bool slides = window > 0 && std::ranges::count(full, layer) == 0;
    drafter.layers[layer] = {.window = slides ? window : 0,
                             .causal = causal == "all" || (slides && causal == "sliding")};
  }
}

}  // namespace

DrafterConfig resolve_drafter(const TrainSettings& settings, const TargetInfo& target) {
  DrafterConfig drafter = settings.init ? initial_drafter(settings, target) : fresh_drafter(settings, target);
  drafter.block_size = settings.block_size.value_or(drafter.block_size);
  drafter.mask_token = static_cast<int32_t>(settings.mask_token_id.value_or(drafter.mask_token));
  set_visibility(drafter, settings);
  set_variant(drafter, settings);
  set_rope_scaling(drafter, settings, target);
  drafter.check_against(target, "The drafter");
  require(settings.init || std::ranges::adjacent_find(drafter.taps, std::greater_equal()) == drafter.taps.end(),
          "--taps must ascend, with no layer twice, because engines capture them in that order.");
  return drafter;
}

void write_back(const DrafterConfig& drafter, TrainSettings& settings) {
  settings.arch = drafter.variant->name();
  settings.layers = std::ssize(drafter.layers);
  settings.block_size = drafter.block_size;
  settings.window = window_of(drafter);
  settings.full_layers = full_layers_of(drafter);
  settings.causal = causality_of(drafter);
  settings.taps = drafter.taps;
  settings.mask_token_id = drafter.mask_token;
  settings.mlp_width = drafter.mlp_width;
}

}  // namespace blockdraft
