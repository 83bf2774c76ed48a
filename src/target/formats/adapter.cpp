#include "target/formats/adapter.h"

#include "base/checksum.h"
#include "base/json.h"
#include "target/formats/fp8_blocks.h"

namespace blockdraft {
namespace {

constexpr int kFormatVersion = 1;
constexpr const char* kChangesFile = "adapter.json";
constexpr const char* kTensorsFile = "adapter.safetensors";
constexpr int64_t kRowsAtOnce = 4096;  // so that an embedding is never whole in fp32

void untie(NamedTensors& base) {
  if (base.contains("embed_tokens.weight")) base.emplace("lm_head.weight", base.at("embed_tokens.weight"));
  if (base.contains("lm_head.weight")) base.emplace("embed_tokens.weight", base.at("lm_head.weight"));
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

bool Adapter::is_in(const Path& folder) {
  return std::filesystem::exists(folder / kChangesFile) && std::filesystem::exists(folder / kTensorsFile);
}

std::string Adapter::fingerprint(const Path& folder) {
  const Json changes = read_json(folder / kChangesFile);
  return concat(std::hex, checksum(MappedFile(folder / kTensorsFile).bytes(), checksum(changes.dump())));
}

void Adapter::replace_and_check(NamedTensors& base) const {
  if (unties_) untie(base);
  const auto weight_named = [&](const std::string& name) -> at::Tensor& {
    require(base.contains(name), "The adapter ", name_, " changes ", name,
            ", which its base model does not have. Name the model that it was trained on with --target, and it with "
            "--adapter.");
    return base.at(name);
  };
  for (const auto& [name, copy] : copies_) {
    weight_named(name) = copy;
    base.erase(name + kFp8ScaleSuffix);
  }
  for (const auto& [name, update] : updates_) {
    const std::vector shape{update.left.size(0), update.right.size(1)};
    require(weight_named(name).sizes() == shape, "The adapter ", name_, " was trained on another model: its ", name,
            " is ", at::IntArrayRef(shape), ", and this base model's is ", weight_named(name).sizes(), ".");
  }
}

void Adapter::add_update(const std::string& name, const at::Tensor& weight) const {
  if (!updates(name)) return;
  const Update& update = updates_.at(name);
  const at::Tensor left = update.left.to(weight.device(), at::kFloat);
  const at::Tensor right = update.right.to(weight.device(), at::kFloat);
  require(left.isfinite().all().item<bool>() && right.isfinite().all().item<bool>(), "In the adapter ", name_,
          ", the update of ", name, " holds NaN or infinity. Use an earlier checkpoint of it.");
  for (int64_t first = 0; first < weight.size(0); first += kRowsAtOnce) {
    const at::Tensor rows = weight.slice(0, first, first + kRowsAtOnce);
    rows.copy_(rows.to(at::kFloat).addmm(left.slice(0, first, first + kRowsAtOnce), right, 1, update.scale));
  }
}

}  // namespace blockdraft
