#include "target/formats/adapter.h"

#include "base/checksum.h"
#include "base/json.h"
#include "target/formats/stored_tensors.h"

namespace blockdraft {
namespace {

constexpr int kFormatVersion = 1;
constexpr const char* kChangesFile = "adapter.json";
constexpr const char* kTensorsFile = "adapter.safetensors";
constexpr int64_t kRowsAtOnce = 4096;  // so that an embedding is never whole in fp32

/// Gives a table that is stored once both of its names.
void untie(NamedTensors& base) {
  const bool has_embedding = holds_weight(base, "embed_tokens.weight");
  if (has_embedding && holds_weight(base, "lm_head.weight")) return;
  for (const auto& [part, tensor] : extract_weight(base, has_embedding ? "embed_tokens.weight" : "lm_head.weight")) {
    base["embed_tokens." + part] = base["lm_head." + part] = tensor;
  }
}

}  // namespace

Adapter::Adapter(const Path& folder) : name_(folder.filename()) {
  require(!std::filesystem::exists(folder / "adapter_config.json"), folder.string(),
          " holds a PEFT adapter, which only the command line and the Python package read. Merge it or move it away.");
  if (!is_in(folder)) return;
  const Config changes = Config::read(folder / kChangesFile);
  require(changes.get<int>("format_version") <= kFormatVersion, changes.origin(),
          " was written by a newer blockdraft. Upgrade to read it.");
  unties_ = changes.get<bool>("unties");
  const NamedTensors stored = read_safetensors(folder / kTensorsFile).tensors;
  const auto tensor = [&](const std::string& key) {
    require(stored.contains(key), "The adapter ", name_, " changed while it was read. Run the command again.");
    return stored.at(key);
  };
  for (const auto& [name, key] : changes.get<Metadata>("copies")) copies_[name] = tensor(key);
  const Config updates = changes.section("updates");
  for (const auto& item : updates.values().items()) {
    const Config update = updates.section(item.key());
    const at::Tensor a = tensor(update.get<std::string>("a"));
    const at::Tensor b = tensor(update.get<std::string>("b"));
    const auto scale = update.get<double>("scale");
    updates_[item.key()] = update.get<bool>("transposed") ? Update{a.t(), b.t(), scale} : Update{b, a, scale};
  }
}

bool Adapter::updates_experts(const Path& folder) {
  const Config updates = Config::read(folder / kChangesFile).section("updates");
  const auto is_of_expert = [](const auto& update) { return update.first.find(".experts.") != std::string::npos; };
  return std::ranges::any_of(updates.values().get<Json::object_t>(), is_of_expert);
}

bool Adapter::is_in(const Path& folder) {
  return std::filesystem::exists(folder / kChangesFile) && std::filesystem::exists(folder / kTensorsFile);
}

std::string Adapter::fingerprint(const Path& folder) {
  const Json changes = read_json(folder / kChangesFile);
  return concat(std::hex, checksum(MappedFile(folder / kTensorsFile).bytes(), checksum(changes.dump())));
}

void Adapter::replace_saved_modules(NamedTensors& base) const {
  if (unties_) untie(base);
  const auto require_in_base = [&](const std::string& name) {
    require(holds_weight(base, name), "The adapter ", name_, " changes ", name,
            ", which its base model does not have. Name the model that it was trained on with --target, and it with "
            "--adapter.");
  };
  for (const auto& [name, update] : updates_) require_in_base(name);
  for (const auto& [name, copy] : copies_) require_in_base(name);
  // The base's scales go with its weight. A copy that is quantised itself brings its own.
  for (const auto& [name, copy] : copies_) extract_weight(base, name);
  for (const auto& [name, copy] : copies_) base[name] = copy;
}

void Adapter::check_update(const std::string& name, at::IntArrayRef shape) const {
  if (!updates(name)) return;
  const std::vector own{updates_.at(name).left.size(0), updates_.at(name).right.size(1)};
  require(shape == own, "The adapter ", name_, " was trained on another model: its ", name, " is ",
          at::IntArrayRef(own), ", and this base model's is ", shape, ".");
}

void Adapter::add_update(const std::string& name, const at::Tensor& weight) const {
  const auto require_finite = [&](const at::Tensor& values) {
    require(values.sum(at::kFloat).isfinite().item<bool>(), "In the adapter ", name_, ", the change of ", name,
            " holds NaN or infinity. Use an earlier checkpoint of it.");
  };
  if (copies_.contains(name)) require_finite(weight);
  if (!updates(name)) return;
  const Update& update = updates_.at(name);
  const at::Tensor left = update.left.to(weight.device(), at::kFloat);
  const at::Tensor right = update.right.to(weight.device(), at::kFloat);
  require_finite(left);
  require_finite(right);
  for (int64_t first = 0; first < weight.size(0); first += kRowsAtOnce) {
    const at::Tensor rows = weight.slice(0, first, first + kRowsAtOnce);
    rows.copy_(rows.to(at::kFloat).addmm(left.slice(0, first, first + kRowsAtOnce), right, 1, update.scale));
  }
}

}  // namespace blockdraft
