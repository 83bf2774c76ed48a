#include "target/formats/stored_weights.h"

#include <algorithm>
#include <array>

#include "base/paging.h"
#include "target/formats/expert_stacks.h"
#include "target/formats/fp8_blocks.h"
#include "target/formats/packed_experts.h"
#include "target/weights.h"

namespace blockdraft {
namespace {

constexpr const char* kEmbedding = "embed_tokens.weight";
constexpr const char* kHead = "lm_head.weight";

/// The vision tower, the MTP head and buffers that the config determines.
bool is_skipped(std::string_view name, const WeightMap& map) {
  constexpr std::array kPrefixes{"model.visual.", "model.vision_", "visual.", "model.language_model.visual.", "mtp."};
  const auto begins_name = [&](std::string_view prefix) { return name.starts_with(prefix); };
  return name.ends_with("rotary_emb.inv_freq") || std::ranges::any_of(kPrefixes, begins_name) ||
         std::ranges::any_of(map.skipped, begins_name);
}

std::string find_prefix(const NamedTensors& tensors) {
  for (const char* prefix : {"model.language_model.", "model."}) {
    const auto first = tensors.lower_bound(prefix);
    if (first != tensors.end() && first->first.starts_with(prefix)) return prefix;
  }
  return "";
}

NamedTensors without_prefix(const NamedTensors& stored, std::string_view prefix, const Path& folder) {
  NamedTensors tensors;
  for (const auto& [name, tensor] : stored) {
    const bool is_new = tensors.emplace(name.substr(name.starts_with(prefix) ? prefix.size() : 0), tensor).second;
    require(is_new, folder.string(), " holds ", name, " under two names. Save the model again.");
  }
  return tensors;
}

/// From its first element to its last. An expert's rows may lie between those of another module.
Bytes extent_of(const Tensor& view) {
  int64_t last = 0;
  for (int64_t dim = 0; dim < view.dim(); ++dim) last += (view.size(dim) - 1) * view.stride(dim);
  return bytes_of(view.as_strided({view.numel() > 0 ? last + 1 : 0}, {1}));
}

/// A tied table may be stored under either name or both.
void resolve_tie(NamedTensors& tensors) {
  if (!holds_weight(tensors, kEmbedding)) {
    for (const auto& [part, tensor] : extract_weight(tensors, kHead)) tensors["embed_tokens." + part] = tensor;
  }
  if (!tensors.contains(kHead) || !tensors.contains(kEmbedding)) return;
  const Tensor& head = tensors.at(kHead);
  const Tensor& embedding = tensors.at(kEmbedding);
  if (head.sizes() == embedding.sizes() && std::ranges::equal(bytes_of(head), bytes_of(embedding))) {
    extract_weight(tensors, kHead);
  }
}

}  // namespace

StoredWeights::StoredWeights(const Path& folder, const TargetConfig& config, const ops::Backend& backend)
    : backend_(backend), adapter_(folder) {
  NamedTensors tensors = read_model_tensors(folder);
  std::erase_if(tensors, [&](const auto& item) { return is_skipped(item.first, config.weight_map); });
  tensors = without_prefix(tensors, config.weight_map.wrapper, folder);
  const std::string prefix = find_prefix(tensors);
  tensors = without_prefix(tensors, prefix, folder);
  unstack_experts(tensors, config.weight_map, concat(folder.string(), ": ", prefix));
  if (config.tied_embeddings) resolve_tie(tensors);
  adapter_.replace_saved_modules(tensors);

  Inventory inventory;
  read_vocabulary(inventory, config, config.tied_embeddings && !holds_weight(tensors, kHead));
  for (int64_t layer = 0; layer < config.layers; ++layer) read_layer(inventory, config, layer);
  read_final_norm(inventory, config);
  take(folder, std::move(tensors), prefix, inventory, config);
}

StoredWeights::StoredWeights(const Path& folder, NamedTensors tensors, const std::string& prefix,
                             const Inventory& expected, const TargetConfig& config, const ops::Backend& backend)
    : backend_(backend) {
  unstack_experts(tensors, config.weight_map, concat(folder.string(), ": ", prefix));
  take(folder, std::move(tensors), prefix, expected, config);
}

void StoredWeights::take(const Path& folder, NamedTensors tensors, const std::string& prefix, const Inventory& expected,
                         const TargetConfig& config) {
  Quantisation quantisation = Quantisation::read(folder);
  keeps_fp8_ = quantisation.method == Quantisation::kFp8;
  StoredTensors stored(std::move(tensors), std::move(quantisation), folder.string(), prefix);
  for (const auto& [spec, storage] : expected.entries()) {
    weights_[spec.name] = stored.take(spec.name, spec.shape);
    adapter_.check_update(spec.name, spec.shape);
  }
  if (const auto name = stored.leftover()) {
    refuse(folder.string(), " holds the tensor ", *name, ", which a ", config.family,
           " model with its config.json does not have. Check that the two belong together.");
  }
}

ops::Linear StoredWeights::read(const std::vector<TensorSpec>& parts, Storage storage) {
  std::vector<Bytes> stored_bytes;
  std::vector<const QuantisedMatrix*> unchanged;
  for (const TensorSpec& part : parts) {
    const StoredTensor& weight = weights_.at(part.name);
    std::ranges::transform(weight.parts, std::back_inserter(stored_bytes), extent_of);
    unchanged.push_back(weight.matrix && !adapter_.updates(part.name) ? &*weight.matrix : nullptr);
  }
  page_in(stored_bytes);
  if (keeps_fp8_ && may_be_quantised(storage)) {
    if (auto kept = keep_fp8_blocks(parts, unchanged, backend_)) return *kept;
  }
  if (storage == Storage::kExperts) {
    if (auto kept = keep_four_bits(parts, unchanged, backend_.device())) return *kept;
  }
  const Joined joined = allocate_joined(parts, options_for(backend_, storage));
  for (size_t i = 0; i < parts.size(); ++i) {
    weights_.at(parts[i].name).copy_to(joined.parts[i]);
    adapter_.add_update(parts[i].name, joined.parts[i]);
  }
  return held_as(storage, backend_, joined.whole);
}

}  // namespace blockdraft
