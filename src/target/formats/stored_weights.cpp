#include "target/formats/stored_weights.h"

#include <algorithm>
#include <array>

#include "base/paging.h"
#include "target/formats/fp8_blocks.h"
#include "target/weights.h"

namespace blockdraft {
namespace {

constexpr const char* kEmbedding = "embed_tokens.weight";
constexpr const char* kHead = "lm_head.weight";
constexpr const char* kStackScaleSuffix = "_scale_inv";

/// The vision tower, the multi-token predictor and buffers that the config determines.
bool is_skipped(std::string_view name) {
  constexpr std::array kPrefixes{"model.visual.", "model.vision_", "visual.", "model.language_model.visual.", "mtp."};
  return name.ends_with("rotary_emb.inv_freq") ||
         std::ranges::any_of(kPrefixes, [&](const char* prefix) { return name.starts_with(prefix); });
}

std::string find_prefix(const NamedTensors& tensors) {
  for (const char* prefix : {"model.language_model.", "model."}) {
    const auto first = tensors.lower_bound(prefix);
    if (first != tensors.end() && first->first.starts_with(prefix)) return prefix;
  }
  return "";
}

NamedTensors without_prefix(const NamedTensors& stored, const std::string& prefix, const Path& folder) {
  NamedTensors tensors;
  for (const auto& [name, tensor] : stored) {
    const bool is_new = tensors.emplace(name.substr(name.starts_with(prefix) ? prefix.size() : 0), tensor).second;
    require(is_new, folder.string(), " holds ", name, " under two names. Save the model again.");
  }
  return tensors;
}

/// Gives the experts of the stack `stem + name`, and their scales, the names that they have when stored apart. Each
/// expert's rows are those of the `modules`, one after another.
void unstack(NamedTensors& tensors, const std::string& stem, const std::string& name,
             const std::vector<std::string>& modules, const std::string& origin) {
  const auto count = std::ssize(modules);
  const Tensor codes = tensors.at(stem + name);
  const bool scaled = tensors.contains(stem + name + kStackScaleSuffix);
  const int64_t multiple = scaled && count > 1 ? count * kFp8Block.rows : count;
  require(codes.dim() == 3 && codes.size(1) % multiple == 0 && (scaled || codes.element_size() > 1), origin, stem, name,
          " holds experts that are stacked in a layout that is not implemented.");
  for (const std::string suffix : {"", kStackScaleSuffix}) {
    const auto entry = tensors.extract(concat(stem, name, suffix));
    if (entry.empty()) continue;
    const Tensor& stack = entry.mapped();
    require(stack.dim() == 3 && stack.numel() > 0, origin, entry.key(), " is not a stack of experts.");
    for (int64_t expert = 0; expert < stack.size(0); ++expert) {
      const std::vector<Tensor> parts = stack[expert].tensor_split(count);
      for (int64_t i = 0; i < count; ++i) tensors[concat(stem, expert, ".", modules[i], ".weight", suffix)] = parts[i];
    }
  }
}

void unstack_experts(NamedTensors& tensors, int64_t layers, const std::string& origin) {
  for (int64_t layer = 0; layer < layers; ++layer) {
    const std::string stem = concat("layers.", layer, ".mlp.experts.");
    if (tensors.contains(stem + "gate_up_proj"))
      unstack(tensors, stem, "gate_up_proj", {"gate_proj", "up_proj"}, origin);
    if (tensors.contains(stem + "down_proj")) unstack(tensors, stem, "down_proj", {"down_proj"}, origin);
  }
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
  Quantisation quantisation = Quantisation::read(folder);
  keeps_fp8_ = quantisation.method == Quantisation::kFp8;
  NamedTensors tensors = read_model_tensors(folder);
  std::erase_if(tensors, [](const auto& item) { return is_skipped(item.first); });
  const std::string prefix = find_prefix(tensors);
  tensors = without_prefix(tensors, prefix, folder);
  unstack_experts(tensors, config.layers, concat(folder.string(), ": ", prefix));
  if (config.tied_embeddings) resolve_tie(tensors);
  adapter_.replace_saved_modules(tensors);

  Inventory inventory;
  read_vocabulary(inventory, config, config.tied_embeddings && !holds_weight(tensors, kHead));
  for (int64_t layer = 0; layer < config.layers; ++layer) read_layer(inventory, config, layer);
  read_final_norm(inventory, config);

  StoredTensors stored(std::move(tensors), std::move(quantisation), folder.string(), prefix);
  for (const auto& [spec, storage] : inventory.entries()) {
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
    std::ranges::transform(weight.parts, std::back_inserter(stored_bytes), bytes_of);
    unchanged.push_back(weight.matrix && !adapter_.updates(part.name) ? &*weight.matrix : nullptr);
  }
  page_in(stored_bytes);
  if (keeps_fp8_ && storage == Storage::kQuantisable) {
    if (auto kept = keep_fp8_blocks(parts, unchanged, backend_)) return *kept;
  }
  const Joined joined = allocate_joined(parts, options_for(backend_, storage));
  for (size_t i = 0; i < parts.size(); ++i) {
    weights_.at(parts[i].name).copy_to(joined.parts[i]);
    adapter_.add_update(parts[i].name, joined.parts[i]);
  }
  return held_as(storage, backend_, joined.whole);
}

}  // namespace blockdraft
