// Where a training run gets the target's hidden states, and whatever else it needs of the target. The trainer and the
// plan see only this interface.
#pragma once

#include <map>
#include <memory>
#include <optional>

#include "base/graph.h"
#include "base/json.h"
#include "data/tables.h"
#include "generate/replies.h"
#include "target/cut.h"

namespace blockdraft {

/// What a drafter reads for each token: the taps side by side, and then the final hidden state if it is wanted.
struct FeatureSpec {
  std::vector<int64_t> taps;
  bool final_hidden = false;

  int64_t width(const TargetInfo& target) const { return (std::ssize(taps) + (final_hidden ? 1 : 0)) * target.hidden; }
  /// How many layers must run.
  int64_t depth(const TargetInfo& target) const { return final_hidden ? target.layers : std::ranges::max(taps) + 1; }
};

/// What a source takes on a target worker's device, for one micro-batch.
struct FeatureCost {
  int64_t weight_bytes = 0;           // while training, less the vocabulary; the workers on a device share them
  int64_t replying_weight_bytes = 0;  // the same while it writes replies
  int64_t activation_bytes = 0;       // of each worker, less its output
  double gemm_flops = 0;
  double mixing_flops = 0;  // attention and the delta rule
};

/// At most a micro-batch of the tokens of a long row, or of a tree of rows.
struct RowPart {
  Tokens tokens;
  int64_t start = 0;            // the tokens before these in their row
  std::optional<int64_t> fork;  // if they are a branch's: where it leaves the trunk, whose later parts do not see it
};

/// One target worker's access to a source. Only that worker's thread calls it, and work goes to the current stream.
class FeatureProducer {
 public:
  virtual ~FeatureProducer() = default;

  /// The features of host `tables`, [tokens, width], on the worker's device or on the host. They are valid until the
  /// next call. Batches with the same `group` hold the same tokens.
  virtual Tensor produce(const BatchTables& tables, std::optional<int64_t> group) = 0;
  /// The same for part of a long row. A row's parts come in order, with no other row's between them. In a tree, each
  /// branch comes when the trunk has reached its fork.
  virtual Tensor produce_part(const RowPart& part) = 0;
  /// Called once those features are on their way to the drafter, for work that must not delay them.
  virtual void after_send() {}
  /// Makes later calls with this many tokens launch a CUDA graph. `produce` has run at that shape.
  virtual void capture(const BatchShape& shape, GraphPool pool) = 0;
};

/// The target's view of one row.
struct RowPrediction {
  Tensor taps;       // [tokens, taps * H]; of a long row, only for its last parts
  Tensor likeliest;  // [tokens after the prompt] int32 on the host: what the target would have written at each
};

/// The stages of each cut target, by the backend of its workers, which is that of its first stage.
using Cuts = std::map<const ops::Backend*, Cut>;

class FeatureSource {
 public:
  virtual ~FeatureSource() = default;

  // These load nothing.
  virtual const TargetInfo& info() const = 0;
  virtual FeatureCost cost(const FeatureSpec& spec, int64_t tokens, ops::Precision precision, bool has_fp8) const = 0;
  /// What a target worker takes besides, to run a row of `row_tokens` in parts of `tokens`.
  virtual int64_t long_row_bytes(const FeatureSpec& spec, int64_t tokens, int64_t row_tokens,
                                 ops::Precision precision) const = 0;
  /// Differs between targets, so that a run resumes only with its own.
  virtual Json fingerprint() const = 0;
  /// Null unless the source runs the target's layers itself. Only then can they be cut, and have costs.
  virtual const TargetConfig* config() const { return nullptr; }
  virtual const LayerCosts& layer_costs(int64_t /*tokens*/, ops::Precision /*precision*/, bool /*has_fp8*/) const {
    refuse("This run does not load the target's layers, so --target-devices cannot cut them with +.");
  }

  struct Needs {
    FeatureSpec spec;
    std::vector<ops::SharedBackend> target_workers;
    std::vector<ops::SharedBackend> drafter_workers;  // which need only the vocabulary
    bool whole_target = false;                        // for `generate` and `predict`
    std::vector<Target>* loaded = nullptr;            // whole targets, which a source may use, and otherwise frees
    int64_t batch_tokens = INT64_MAX;
    int64_t long_row = 0;  // the most tokens that a row above `batch_tokens` has
    Cuts cuts;
  };
  /// Called once, before any of the methods below.
  virtual void load(const Needs& needs, const Progress& progress) = 0;

  /// As `generate_replies`.
  virtual void generate(const std::vector<Prompt>& prompts, const ReplySettings& settings, const OnReply& on_reply,
                        const Batching& batching) const = 0;
  virtual RowPrediction predict(const Row& row) const = 0;
  /// Frees what only `generate` and `predict` need.
  virtual void release_whole_target() = 0;

  /// For one of the drafter workers' backends.
  virtual Vocabulary vocabulary(const ops::Backend& backend) const = 0;
  /// For one of the target workers' backends, and batches up to `capacity`. The features have the given dtype.
  virtual std::unique_ptr<FeatureProducer> producer(const ops::Backend& backend, const BatchShape& capacity,
                                                    at::ScalarType dtype) const = 0;
};

}  // namespace blockdraft
