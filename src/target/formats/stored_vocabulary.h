// The embedding, head and final norm of a checkpoint of any family. The shards that hold none of them may be absent.
#pragma once

#include <set>

#include "target/formats/stored_tensors.h"
#include "target/info.h"
#include "target/vocabulary.h"

namespace blockdraft {

/// The files that StoredVocabulary reads. It needs only the index, if the model has one.
std::set<std::string> vocabulary_shards(const Path& folder);

class StoredVocabulary {
 public:
  /// Maps the files, and copies nothing.
  StoredVocabulary(const Path& folder, const TargetInfo& target);

  Vocabulary load(const ops::Backend& backend) const;
  /// A hash from the first bytes of each tensor.
  std::string fingerprint() const;

  // These give [tokens, H] fp32 on the host, for tokens [tokens] int64.
  at::Tensor embedding_rows(const at::Tensor& tokens) const { return rows_of(embedding_, tokens); }
  at::Tensor head_rows(const at::Tensor& tokens) const { return rows_of(head_.value_or(embedding_), tokens); }

  /// [H] fp32 on the host. The bias may be undefined.
  const at::Tensor& norm_weight() const { return norm_weight_; }
  const at::Tensor& norm_bias() const { return norm_bias_; }
  /// From the config. Unlike in `Vocabulary::cap`, the multiplier counts with no cap too.
  const LogitCap& logits() const { return logits_; }

 private:
  at::Tensor rows_of(const StoredTensor& table, const at::Tensor& tokens) const;

  std::vector<int64_t> shape_;
  StoredTensor embedding_;
  std::optional<StoredTensor> head_;  // none if the embedding is the head too
  at::Tensor norm_weight_;
  at::Tensor norm_bias_;
  LogitCap logits_;
};

}  // namespace blockdraft
