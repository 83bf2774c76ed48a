#include "drafter/io/tensors.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/bincount.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>

#include "drafter/io/dialects.h"
#include "drafter/io/speculators.h"
#include "target/formats/stored_tensors.h"

namespace blockdraft {
namespace {

constexpr double kExcludedLogit = -1e4;  // finite, so that differences of logits are too
constexpr const char* kHead = "lm_head.weight";
constexpr const char* kMarkovOut = "markov_head.markov_w2.weight";  // has a row for each token that may be drafted
constexpr const char* kConfidence = "confidence_head.proj.weight";

bool has_row_for_each_token(const std::string& name) {
  return name.starts_with("markov_head.") || name.ends_with("_codebook");
}

bool is_of_confidence_head(const std::string& name) { return name.starts_with("confidence_head."); }

class WeightsReader {
 public:
  WeightsReader(const Path& folder, const DrafterConfig& config)
      : folder_(folder),
        config_(config),
        drafter_(concat("The drafter ", folder.string())),
        file_(io::read_config_file(folder)),
        vocabulary_(
            (is_speculators(file_) ? speculators_backbone(file_) : file_).size("vocab_size", config.vocabulary)),
        tensors_(io::read_tensor_files(folder)),
        tokens_(read_tokens()) {}

  Reductions read(const Buckets& buckets) {
    const NamedTensors weights = view_by_name(config_, buckets);
    Reductions reductions{.lacks_confidence_head =
                              weights.contains(kConfidence) && !holds_weight(tensors_, kConfidence)};
    // The confidence head may read the hidden state alone, without the Markov head's code that follows it.
    const bool reads_no_code = tensors_.contains(kConfidence) && tensors_.at(kConfidence).numel() == config_.hidden;
    drop_borrowed("embed_tokens.weight");
    if (!tokens_.defined()) drop_borrowed(kHead);

    StoredTensors stored(tensors_, Quantisation::read(folder_), drafter_);
    for (const auto& [name, weight] : weights) {
      if (reductions.lacks_confidence_head && is_of_confidence_head(name)) continue;
      if (has_row_for_each_token(name)) {
        read_table(stored, name, weight);
      } else {
        const Tensor part = name == kConfidence && reads_no_code ? weight.zero_().narrow(1, 0, config_.hidden) : weight;
        stored.take(name, part.sizes()).copy_to(part);
      }
      require(weight.isfinite().all().item<bool>(), "In the drafter ", folder_.string(), ", ", name,
              " holds NaN or infinity. Export an earlier checkpoint.");
    }
    if (tokens_.defined()) {
      const Tensor known = tokens_ < config_.vocabulary;
      reductions.draft_tokens = tokens_.index({known});
      reductions.head = read_whole(stored, kHead, tokens_.size(0), config_.hidden).index({known});
    }
    if (const auto name = stored.leftover()) refuse(drafter_, " has the unknown tensor ", *name, ".");
    return reductions;
  }

 private:
  /// Undefined unless the vocabulary is reduced. "d2t" holds each token less its row, and "t2d" says the same.
  Tensor read_tokens() {
    tensors_.erase("t2d");
    const auto entry = tensors_.extract("d2t");
    const int64_t size = file_.size("draft_vocab_size", entry.empty() ? vocabulary_ : entry.mapped().numel());
    if (size == vocabulary_ && (entry.empty() || !entry.mapped().to(at::kFloat).any().item<bool>())) return {};
    require(!entry.empty(), drafter_, " has a reduced draft vocabulary, and lacks the tensor d2t that lists it.");
    const Tensor& offsets = entry.mapped();
    const auto require_valid = [&](bool valid) {
      require(valid, drafter_, " has a vocabulary of its own, and its d2t does not list ", size, " of the ",
              vocabulary_, " tokens.");
    };
    require_valid(size > 0 && size < vocabulary_ && offsets.sizes() == at::IntArrayRef(size) &&
                  at::isIntegralType(offsets.scalar_type(), /*includeBool=*/false));
    const Tensor tokens = offsets + at::arange(size);
    require_valid(tokens.min().item<int64_t>() >= 0 && tokens.max().item<int64_t>() < vocabulary_);
    require_valid(at::bincount(tokens).max().item<int64_t>() == 1 && tokens.min().item<int64_t>() < config_.vocabulary);
    return tokens;
  }

  /// A drafter may ship copies of the target's embedding and head. The target's own are used instead, as in `dflash`,
  /// `speculators` and SGLang.
  void drop_borrowed(const std::string& name) {
    const NamedTensors parts = extract_weight(tensors_, name);
    if (!parts.contains("weight")) return;
    require(parts.at("weight").dim() > 0 && parts.at("weight").size(0) == vocabulary_, drafter_,
            " has a vocabulary of its own (", name, "), and no tensor d2t that lists it.");
  }

  void read_table(StoredTensors& stored, const std::string& name, const Tensor& weight) const {
    const Tensor tokens = name == kMarkovOut && tokens_.defined() ? tokens_ : at::arange(vocabulary_);
    const Tensor rows = read_whole(stored, name, tokens.size(0), weight.size(1));
    const Tensor all = at::zeros({std::max(vocabulary_, config_.vocabulary), weight.size(1)});
    weight.copy_(all.index_copy_(0, tokens, rows).narrow(0, 0, config_.vocabulary));
  }

  static Tensor read_whole(StoredTensors& stored, const std::string& name, int64_t rows, int64_t columns) {
    const StoredTensor tensor = stored.take(name, {rows, columns});
    Tensor values = at::empty({rows, columns});
    tensor.copy_to(values);
    return values;
  }

  Path folder_;
  const DrafterConfig& config_;
  std::string drafter_;  // in messages
  Config file_;
  int64_t vocabulary_;  // of the target that it was made for
  NamedTensors tensors_;
  Tensor tokens_;
};

}  // namespace

Json Reductions::keys() const {
  Json keys = Json::object();
  if (draft_tokens.defined()) keys["draft_vocab_size"] = draft_tokens.size(0);
  if (lacks_confidence_head) keys["enable_confidence_head"] = keys["confidence_head_with_markov"] = false;
  return keys;
}

Vocabulary Reductions::applied_to(Vocabulary targets) const {
  if (!draft_tokens.defined()) return targets;
  Tensor& whole = targets.head.weight;
  const Tensor tokens = draft_tokens.to(whole.device());
  const Tensor rows = head.to(whole.options());
  if (!rows.equal(whole.index_select(0, tokens))) whole = whole.index_copy(0, tokens, rows);  // else no copy is needed
  targets.head.bias = whole.new_full({whole.size(0)}, kExcludedLogit).index_fill_(0, tokens, 0);
  return targets;
}

Reductions read_drafter_weights(const Path& folder, const DrafterConfig& config, const Buckets& weights) {
  return WeightsReader(folder, config).read(weights);
}

NamedTensors io::tensors_to_store(const DrafterConfig& config, const Buckets& weights, const Reductions& reductions) {
  NamedTensors tensors = view_by_name(config, weights);
  for (auto& [name, tensor] : tensors) tensor = tensor.cpu().to(at::kBFloat16);
  if (reductions.lacks_confidence_head) {
    std::erase_if(tensors, [](const auto& item) { return is_of_confidence_head(item.first); });
  }
  const Tensor& tokens = reductions.draft_tokens;
  if (!tokens.defined()) return tensors;
  if (tensors.contains(kMarkovOut)) tensors[kMarkovOut] = tensors[kMarkovOut].index_select(0, tokens);
  tensors[kHead] = reductions.head.to(at::kBFloat16);
  tensors["d2t"] = tokens - at::arange(tokens.size(0));
  tensors["t2d"] = at::zeros({config.vocabulary}, at::kBool).index_fill_(0, tokens, true);
  return tensors;
}

}  // namespace blockdraft
