// The frozen model, or a range of its layers.
#pragma once

#include <optional>
#include <vector>

#include "base/progress.h"
#include "ops/packing.h"
#include "target/weights.h"

namespace blockdraft {

/// For a device that holds a drafter and no target.
Vocabulary load_vocabulary(const Path& folder, const TargetConfig& config, const ops::Backend& backend);
Vocabulary random_vocabulary(const TargetConfig& config, const ops::Backend& backend, uint64_t seed);

/// Layers [first, end).
struct LayerRange {
  int64_t first = 0;
  int64_t end = 0;
};

struct OutputRequest {
  std::vector<int64_t> taps;  // layers after which to keep the residual stream, in any order
  bool final_hidden = false;  // without it the pass stops after the last tap
  Tensor taps_out;            // where to write the taps, with any row stride, if not to a new tensor
};

struct TargetOutput {
  Tensor taps;          // [tokens, taps * H]
  Tensor final_hidden;  // [tokens, H], after the final norm
};

/// Holds only weights, so any number of threads may run it at once.
class Target {
 public:
  /// `layers` limits how many are loaded, from the first.
  static Target load(const Path& folder, ops::SharedBackend backend, std::optional<int64_t> layers = {},
                     const Progress& progress = no_progress);
  /// One stage of a target that is cut between layers. Only a stage at either end holds the vocabulary.
  static Target load_stage(const Path& folder, ops::SharedBackend backend, LayerRange layers,
                           const Progress& progress = no_progress);
  static Target random(const TargetConfig& config, ops::SharedBackend backend, uint64_t seed,
                       std::optional<int64_t> layers = {});

  /// Frees every layer from `end` on.
  void truncate(int64_t end);

  /// Runs on `backend` from now on, if that has the same device and precision. Says whether it does.
  bool move_to(const ops::SharedBackend& backend);

  /// tokens [tokens] int32. Rows never see each other.
  TargetOutput forward(const Tensor& tokens, const ops::Packing& packing, const OutputRequest& request) const;
  /// With `mixer` deciding what each token sees. positions [tokens] int32 serve only the rotary embedding.
  TargetOutput forward(const Tensor& tokens, const Tensor& positions, TokenMixer& mixer,
                       const OutputRequest& request) const;

  // `forward` in two parts, so that each stage can run its own range and hand the stream on.
  Residual embed(const Tensor& tokens) const;
  /// Writes only the taps that lie in `range`, and gives the final hidden state only if `range` ends the model.
  TargetOutput forward_layers(LayerRange range, Residual& stream, const Tensor& positions, TokenMixer& mixer,
                              const OutputRequest& request) const;

  const TargetConfig& config() const { return config_; }
  const Vocabulary& vocabulary() const { return vocabulary_; }
  /// [rows, H] -> [rows, V]
  Tensor logits(const Tensor& final_hidden) const;

  const ops::SharedBackend& backend() const { return backend_; }

 private:
  Target(TargetConfig config, ops::SharedBackend backend, WeightSource& source, bool tied, LayerRange range,
         const Progress& progress);

  TargetConfig config_;
  ops::SharedBackend backend_;
  std::vector<ops::Rotary> rotaries_;
  Vocabulary vocabulary_;
  int64_t first_layer_;
  std::vector<Layer> layers_;
  ops::Norm embedding_norm_;  // if it has a weight
  ops::Norm final_norm_;
};

}  // namespace blockdraft
