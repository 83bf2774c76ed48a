#include "target/mtp_head.h"

#include <ATen/ops/cat.h>

#include "target/formats/stored_weights.h"

namespace blockdraft {
namespace {

constexpr std::string_view kPrefix = "mtp.";

/// Some quantisers put the head in a file of its own, beside a model.safetensors.
NamedTensors stored_head(const Path& folder) {
  NamedTensors head;
  const auto collect = [&](const NamedTensors& tensors) {
    for (const auto& [name, tensor] : tensors) {
      if (name.starts_with(kPrefix)) head.emplace(name.substr(kPrefix.size()), tensor);
    }
  };
  collect(read_model_tensors(folder));
  if (!head.empty()) return head;
  for (const Path& file : std::filesystem::directory_iterator(folder)) {
    if (file.extension() == ".safetensors" && file.stem().string().find("mtp") != std::string::npos) {
      collect(read_safetensors(file).tensors);
    }
  }
  return head;
}

/// vLLM runs a head's first layer for every draft, however many it has.
bool is_of_later_layer(const std::string& name) {
  return name.starts_with("layers.") && !name.starts_with("layers.0.");
}

/// The head's layer is like any attention layer of the target.
const LayerSpec& attention_layer(const TargetConfig& config) {
  const auto attends = [](const LayerSpec& spec) { return std::holds_alternative<AttentionSpec>(spec.mixer); };
  const auto found = std::ranges::find_if(config.layer_specs, attends);
  require(found != config.layer_specs.end(), "The target has no attention layer, from which the head takes its shape.");
  return *found;
}

}  // namespace

std::optional<MtpHead> MtpHead::load(const Path& folder, const Target& target) {
  const TargetConfig& config = target.config();
  NamedTensors tensors = stored_head(folder);
  if (!config.family.starts_with("qwen3_5")) {
    require(tensors.empty(), "Only the heads of Qwen3.5 and later are implemented, and this is a ", config.family,
            " model.");
    return {};
  }
  require(!tensors.empty(), folder.string(), " holds no tensors named mtp.*. transformers drops them when it saves a ",
          "model, so copy them from the original checkpoint.");
  std::erase_if(tensors, [](const auto& item) { return is_of_later_layer(item.first); });
  Inventory inventory;
  read_weights(inventory, config);
  StoredWeights source(folder, std::move(tensors), std::string(kPrefix), inventory, config, *target.backend());
  return MtpHead(target, source);
}

MtpHead::Weights MtpHead::read_weights(WeightSource& source, const TargetConfig& config) {
  const WeightScope scope(source, config.hidden, config.final_norm);
  return {.embedding_norm = scope.norm("pre_fc_norm_embedding", config.hidden),
          .state_norm = scope.norm("pre_fc_norm_hidden", config.hidden),
          .merge = scope.linear({{"fc", config.hidden}}, 2 * config.hidden, /*biased=*/false, Storage::kCompute),
          .layer = {attention_layer(config), source, config.hidden, 0},
          .final_norm = read_final_norm(source, config)};
}

MtpHead::MtpHead(const Target& target, WeightSource& source)
    : target_(target), weights_(read_weights(source, target.config())) {
  for (const RotaryConfig& rotary : target.config().rotaries)
    rotaries_.push_back(rotary.on(target.backend()->device()));
}

Tensor MtpHead::forward(const Tensor& states, const Tensor& tokens, const Tensor& positions, TokenMixer& mixer) const {
  const ops::Backend& backend = *target_.backend();
  const Tensor both = at::cat({ops::add_rms_norm(backend, target_.embed(tokens).sum, {}, weights_.embedding_norm).out,
                               ops::add_rms_norm(backend, states, {}, weights_.state_norm).out},
                              1);
  std::vector<Tensor> rotations;
  rotations.reserve(rotaries_.size());
  for (const ops::Rotary& rotary : rotaries_) rotations.push_back(ops::rotation_table(rotary, positions));
  Residual stream{.sum = ops::linear(backend, both, weights_.merge)};
  weights_.layer.forward({backend, mixer, rotations, 0}, stream);
  return ops::add_rms_norm(backend, stream.sum, stream.update, weights_.final_norm).out;
}

}  // namespace blockdraft
