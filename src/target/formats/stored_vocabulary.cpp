#include "target/formats/stored_vocabulary.h"

#include <regex>

#include <ATen/ops/empty.h>

#include "base/checksum.h"
#include "target/any_family.h"
#include "target/formats/adapter.h"

namespace blockdraft {
namespace {

using at::Tensor;

constexpr const char* kOneFile = "model.safetensors";
constexpr const char* kIndex = "model.safetensors.index.json";
constexpr size_t kLongestName = 256;  // matching a pattern takes stack for each character

/// The file of each tensor.
Metadata weight_map(const Path& folder) {
  if (!std::filesystem::exists(folder / kOneFile)) {
    require(std::filesystem::exists(folder / kIndex), folder.string(), " has neither ", kOneFile, " nor ", kIndex,
            ". Other weight formats are not read.");
    return Config::read(folder / kIndex).get<Metadata>("weight_map");
  }
  Metadata files;
  for (const auto& [name, tensor] : read_safetensors(folder / kOneFile).tensors) files[name] = kOneFile;
  return files;
}

/// The module, with its last dot, whose name ends in one of `names` and lies in the language model. Empty if none does.
std::string find_module(const Metadata& files, const char* names, const Path& folder) {
  const std::regex pattern(concat(R"(((?:(?:model|language_model|text_model|llm|thinker|transformer|decoder|backbone|)",
                                  R"(gpt_neox)\.)*(?:)", names, R"()\.)\w+)"));
  std::set<std::string> modules;
  for (const auto& [name, file] : files) {
    std::smatch match;
    if (name.size() <= kLongestName && std::regex_match(name, match, pattern)) modules.insert(match[1]);
  }
  require(modules.size() <= 1, folder.string(), " has several tensors for one role (", join(modules),
          "), and which is the language model's is not known.");
  return modules.empty() ? "" : *modules.begin();
}

struct Place {
  std::string name;
  std::string file;
};

/// By the names that Llama gives them, less its prefix.
std::map<std::string, Place> find_tensors(const Path& folder) {
  const Metadata files = weight_map(folder);
  const Metadata modules{
      {"embed_tokens.",
       find_module(files, "embed_tokens|embed|embed_in|embeddings|tok_embeddings|word_embeddings|wte", folder)},
      {"lm_head.", find_module(files, "lm_head|head|embed_out|output", folder)},
      {"norm.",
       find_module(files, "norm|norm_f|ln_f|final_norm|final_layernorm|final_layer_norm|embedding_norm", folder)}};
  require(!modules.at("embed_tokens.").empty() || !modules.at("lm_head.").empty(), folder.string(),
          " has no tensor with a known name for an embedding, such as model.embed_tokens.weight.");
  require(!modules.at("norm.").empty(), folder.string(),
          " has no tensor with a known name for a final norm, such as model.norm.weight.");
  std::map<std::string, Place> places;
  for (const auto& [name, file] : files) {
    for (const auto& [role, module] : modules) {
      if (!module.empty() && name.starts_with(module)) places[role + name.substr(module.size())] = {name, file};
    }
  }
  return places;
}

NamedTensors read_tensors(const Path& folder) {
  NamedTensors tensors;
  for (const auto& [name, place] : find_tensors(folder)) {
    require(std::filesystem::exists(folder / place.file), "The shard ", place.file, ", which holds ", place.name,
            ", is missing from ", folder.string(), ". Download or copy it again.");
    const NamedTensors stored = read_safetensors(folder / place.file).tensors;
    require(stored.contains(place.name), (folder / place.file).string(), " lacks the tensor ", place.name,
            ", which the index puts there.");
    tensors[name] = stored.at(place.name);
  }
  return tensors;
}

LogitCap read_logit_scales(const Path& folder) {
  const Config text = language_model_config(Config::read(folder / "config.json"));
  const double divisor = text.get("logits_scaling", 1.0);
  require(divisor > 0, text.origin(), ": \"logits_scaling\" must be above 0.");
  return {.multiplier = text.get("logit_scale", text.get("output_multiplier", 1.0)) / divisor,
          .soft_cap = text.get("final_logit_softcapping", 0.0)};
}

bool is_same_table(const StoredTensor& one, const StoredTensor& other) {
  return std::ranges::equal(one.parts, other.parts, [](const Tensor& first, const Tensor& second) {
    return first.is_contiguous() && second.is_contiguous() && std::ranges::equal(bytes_of(first), bytes_of(second));
  });
}

}  // namespace

std::set<std::string> vocabulary_shards(const Path& folder) {
  if (!std::filesystem::exists(folder / kIndex)) return {kOneFile};
  std::set<std::string> shards;
  for (const auto& [name, place] : find_tensors(folder)) shards.insert(place.file);
  return shards;
}

StoredVocabulary::StoredVocabulary(const Path& folder, const TargetInfo& target)
    : shape_{target.vocabulary, target.hidden}, logits_(read_logit_scales(folder)) {
  require(!Adapter::is_in(folder), "A feature server cannot stand for a target with an adapter. Merge the two.");
  NamedTensors tensors = read_tensors(folder);
  require(!tensors.contains("lm_head.bias") || !tensors.at("lm_head.bias").any().item<bool>(), "The head of ",
          folder.string(), " has a bias, which a drafter cannot use.");
  const bool has_embedding = holds_weight(tensors, "embed_tokens.weight");
  const bool has_both = has_embedding && holds_weight(tensors, "lm_head.weight");
  const bool has_bias = tensors.contains("norm.bias");
  // The layers are not read, so their quantisation need not be one that is implemented.
  const bool is_plain = std::ranges::all_of(
      tensors, [](const auto& item) { return item.second.is_floating_point() && item.second.element_size() > 1; });
  StoredTensors stored(std::move(tensors), is_plain ? Quantisation() : Quantisation::read(folder), folder.string());

  embedding_ = stored.take(has_embedding ? "embed_tokens.weight" : "lm_head.weight", shape_);
  if (has_both) head_ = stored.take("lm_head.weight", shape_);
  if (has_both && target.tied_embeddings && is_same_table(*head_, embedding_)) head_.reset();
  const auto vector = [&](const char* name) { return stored.take(name, {target.hidden}).parts[0].to(at::kFloat); };
  norm_weight_ = vector("norm.weight");
  if (has_bias) norm_bias_ = vector("norm.bias");
}

Vocabulary StoredVocabulary::load(const ops::Backend& backend) const {
  const auto on_device = [&](const StoredTensor& table) {
    Tensor weight = at::empty(shape_, backend.tensor_options());
    table.copy_to(weight);
    return weight;
  };
  const Tensor embedding = on_device(embedding_);
  return {.embedding = embedding,
          .head = {.weight = head_ ? on_device(*head_) : embedding},
          .cap = logits_.soft_cap > 0 ? logits_ : LogitCap()};
}

std::string StoredVocabulary::fingerprint() const {
  constexpr size_t kFingerprintedBytes = 1 << 16;
  uint64_t sum = 0;
  for (const Tensor& tensor : {embedding_.parts[0], head_.value_or(embedding_).parts[0], norm_weight_}) {
    const Tensor contiguous = tensor.contiguous();
    const Bytes bytes = bytes_of(contiguous);
    sum = checksum(bytes.first(std::min(bytes.size(), kFingerprintedBytes)), sum);
  }
  return concat(std::hex, sum);
}

Tensor StoredVocabulary::rows_of(const StoredTensor& table, const Tensor& tokens) const {
  if (!table.matrix) return table.parts[0].index_select(0, tokens).to(at::kFloat);
  const Tensor whole = at::empty(shape_, at::kFloat);
  table.copy_to(whole);
  return whole.index_select(0, tokens);
}

}  // namespace blockdraft
