// What the layouts share: the transformers config that describes the drafter's layers, and the reading of single keys.
#pragma once

#include "base/json.h"
#include "drafter/config.h"

namespace blockdraft::io {

constexpr const char* kEmbeddingScaleKey = "input_embedding_scale";
/// Written as "blockdraft_format_version". A drafter with a higher one is refused.
constexpr int kFormatVersion = 1;
constexpr const char* kStoredDtype = "bfloat16";
constexpr int64_t kMaxLayers = 256;
constexpr const char* kSliding = "sliding_attention";

/// Fills in all but the block size, the mask token, the taps and the number of target layers. Sliding layers come out
/// causal and full layers bidirectional, which is what a config with no key for causality means.
DrafterConfig read_backbone(const Config& model, const std::shared_ptr<const Variant>& variant);
/// Spells out every setting that an engine might default, in both spellings where there are two.
Json backbone_config(const DrafterConfig& config, const TargetInfo& target);

Scales read_scales(const Config& config);
/// Those that are not plain.
Json scale_keys(const Scales& scales);
/// For a place where programs disagree on what the keys mean, or do not read them.
void refuse_scales(const Config& config, const std::string& where);

int32_t read_mask_token(const Config& config);
/// `first_layer` is the number by which the key means the output of the target's first layer.
std::vector<int64_t> read_taps(const Config& config, const std::string& key, int64_t first_layer);
void set_causal(DrafterConfig& config, bool causal);

/// Refuses the config, by the name of `feature`, if it is `found` there.
void refuse_if(bool found, const Config& config, const std::string& feature);
/// Refuses keys by which engines would compute something other than `variant`.
void refuse_other_computations(const Config& config, const Variant& variant);

}  // namespace blockdraft::io
