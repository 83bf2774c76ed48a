#include "target/formats/stored_weights.h"

#include <algorithm>
#include <array>
#include <set>

#include "base/paging.h"
#include "target/formats/fp8_blocks.h"
#include "target/weights.h"

namespace blockdraft {
namespace {

constexpr const char* kEmbedding = "embed_tokens.weight";
constexpr const char* kHead = "lm_head.weight";

/// The vision tower, the multi-token predictor and buffers that the config determines.
bool is_skipped(std::string_view name) {
  constexpr std::array kPrefixes{"model.visual.", "visual.", "model.language_model.visual.", "mtp."};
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

}  // namespace

StoredWeights::StoredWeights(const Path& folder, const TargetConfig& config, const ops::Backend& backend)
    : backend_(backend), folder_(folder.string()), adapter_(folder) {
  NamedTensors stored = read_model_tensors(folder);
  std::erase_if(stored, [](const auto& item) { return is_skipped(item.first); });
  prefix_ = find_prefix(stored);
  for (const auto& [name, tensor] : stored) {
    const bool is_new = tensors_.emplace(name.substr(name.starts_with(prefix_) ? prefix_.size() : 0), tensor).second;
    require(is_new, folder_, " holds ", name, " under two names. Save the model again.");
  }
  unstack_experts(config);
  if (config.tied_embeddings) resolve_tie();
  adapter_.replace_and_check(tensors_);
  check(config);
}

/// Gives stacked experts, and their scales, the names that they have when stored apart.
void StoredWeights::unstack_experts(const TargetConfig& config) {
  for (int64_t layer = 0; layer < config.layers; ++layer) {
    const std::string stem = concat("layers.", layer, ".mlp.experts.");
    const auto* mixture = std::get_if<MixtureSpec>(&config.layer_specs[layer].mlp);
    if (mixture == nullptr || !tensors_.contains(stem + "gate_up_proj")) continue;
    const int64_t experts = mixture->experts;
    const int64_t width = mixture->expert_width;
    check_tensor({stem + "gate_up_proj", {experts, 2 * width, config.hidden}});
    check_tensor({stem + "down_proj", {experts, config.hidden, width}});
    const auto in_fp8 = [&](const char* name) { return fp8_blocks().stores(tensors_, stem + name); };
    const bool scaled = in_fp8("gate_up_proj");
    require(scaled == in_fp8("down_proj") && (!scaled || width % kernels::kScaleBlock == 0), folder_, ": ",
            stored_name(stem), "* are stacked in an FP8 layout that is not implemented.");
    for (const std::string suffix : {"", kFp8ScaleSuffix}) {
      if (!suffix.empty() && !scaled) break;
      const Tensor gate_up = tensors_.extract(concat(stem, "gate_up_proj", suffix)).mapped();
      const Tensor down = tensors_.extract(concat(stem, "down_proj", suffix)).mapped();
      for (int64_t expert = 0; expert < experts; ++expert) {
        const std::vector<Tensor> halves = gate_up[expert].chunk(2);
        tensors_[concat(stem, expert, ".gate_proj.weight", suffix)] = halves[0];
        tensors_[concat(stem, expert, ".up_proj.weight", suffix)] = halves[1];
        tensors_[concat(stem, expert, ".down_proj.weight", suffix)] = down[expert];
      }
    }
  }
}

/// A tied table may be stored under either name or both.
void StoredWeights::resolve_tie() {
  if (tied()) return;
  const Tensor& head = tensors_.at(kHead);
  const Tensor& embedding = tensors_.emplace(kEmbedding, head).first->second;
  if (head.sizes() == embedding.sizes() && std::ranges::equal(bytes_of(head), bytes_of(embedding))) {
    tensors_.erase(kHead);
  }
}

void StoredWeights::check(const TargetConfig& config) const {
  Inventory inventory;
  read_vocabulary(inventory, config, config.tied_embeddings && tied());
  for (int64_t layer = 0; layer < config.layers; ++layer) read_layer(inventory, config, layer);
  read_final_norm(inventory, config);

  std::set<std::string> expected;
  for (const auto& [spec, storage] : inventory.entries()) {
    for (const std::string& name : check_tensor(spec)) expected.insert(name);
  }
  for (const auto& [name, tensor] : tensors_) {
    require(expected.contains(name), folder_, " holds the tensor ", stored_name(name), ", which a ", config.family,
            " model with its config.json does not have. Check that the two belong together.");
  }
}

std::vector<std::string> StoredWeights::check_tensor(const TensorSpec& spec) const {
  const std::string& name = spec.name;
  const at::IntArrayRef shape = spec.shape;
  require(tensors_.contains(name), folder_, " lacks the tensor ", stored_name(name),
          ". Check that its weights are complete and belong to its config.json.");
  const Tensor& tensor = tensors_.at(name);
  require(tensor.is_floating_point(), folder_, ": ", stored_name(name), " holds ", tensor.scalar_type(),
          " values, and such quantisation is not implemented.");
  require(tensor.sizes() == shape, folder_, ": ", stored_name(name), " has the shape ", tensor.sizes(),
          ", but config.json implies ", shape, ".");
  std::vector<std::string> names{name};
  const Quantisation* quantisation = quantisation_of(tensors_, name);
  if (quantisation == nullptr) return names;
  require(shape.size() >= 2 && !name.ends_with("conv1d.weight"), folder_, ": ", stored_name(name),
          " is in FP8, which is implemented only for matrices.");
  for (const TensorSpec& companion : quantisation->companions(spec)) names.push_back(check_tensor(companion).front());
  return names;
}

std::string StoredWeights::stored_name(const std::string& name) const {
  return name.starts_with("lm_head.") ? name : prefix_ + name;
}

ops::Linear StoredWeights::read(const std::vector<TensorSpec>& parts, Storage storage) {
  std::vector<Bytes> stored_bytes(parts.size());
  std::ranges::transform(parts, stored_bytes.begin(),
                         [&](const TensorSpec& part) { return bytes_of(tensors_.at(part.name)); });
  page_in(stored_bytes);
  const Quantisation* first = quantisation_of(tensors_, parts[0].name);
  const bool updated = std::ranges::any_of(parts, [&](const TensorSpec& part) { return adapter_.updates(part.name); });
  if (first != nullptr && storage == Storage::kQuantisable && !updated) {
    if (auto kept = first->keep(tensors_, parts, backend_)) return *kept;
  }
  const Joined joined = allocate_joined(parts, options_for(backend_, storage));
  for (size_t i = 0; i < parts.size(); ++i) {
    const Tensor& stored = tensors_.at(parts[i].name);
    if (const Quantisation* quantisation = quantisation_of(tensors_, parts[i].name)) {
      joined.parts[i].copy_(quantisation->dequantise(tensors_, parts[i].name, backend_.device()));
    } else {  // another dtype is converted on the device, so that the host holds no copy
      joined.parts[i].copy_(stored.dtype() == joined.whole.dtype() ? stored : stored.to(backend_.device()));
    }
    adapter_.add_update(parts[i].name, joined.parts[i]);
  }
  return held_as(storage, backend_, joined.whole);
}

}  // namespace blockdraft
