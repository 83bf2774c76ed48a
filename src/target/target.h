// The frozen model.
#pragma once

#include <optional>
#include <vector>

#include "base/progress.h"
#include "ops/packing.h"
#include "target/config.h"
#include "target/layers/token_mixer.h"
#include "target/weights.h"

namespace blockdraft {

/// For a device that holds a drafter and no target.
Vocabulary load_vocabulary(const Path& folder, const TargetConfig& config, const ops::Backend& backend);
Vocabulary random_vocabulary(const TargetConfig& config, const ops::Backend& backend, uint64_t seed);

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
  /// `layers` limits how many are loaded.
  static Target load(const Path& folder, ops::SharedBackend backend, std::optional<int64_t> layers = {},
                     const Progress& progress = no_progress);
  static Target random(const TargetConfig& config, ops::SharedBackend backend, uint64_t seed,
                       std::optional<int64_t> layers = {});

  /// Frees all but the first `layers`.
  void truncate(int64_t layers);

  /// tokens [tokens] int32. Rows never see each other.
  TargetOutput forward(const Tensor& tokens, const ops::Packing& packing, const OutputRequest& readout) const;
  /// With `mixer` deciding what each token sees. positions [tokens] int32 serve only the rotary embedding.
  TargetOutput forward(const Tensor& tokens, const Tensor& positions, TokenMixer& mixer, const OutputRequest& readout) const;

  const TargetConfig& config() const { return config_; }
  const Vocabulary& vocabulary() const { return vocabulary_; }
  const ops::SharedBackend& backend() const { return backend_; }

 private:
  Target(TargetConfig config, ops::SharedBackend backend, WeightSource& source, bool tied,
         std::optional<int64_t> layers, const Progress& progress);

  TargetConfig config_;
  ops::SharedBackend backend_;
  ops::Rotary rotary_;
  Vocabulary vocabulary_;
  std::vector<LayerWeights> layers_;
  ops::Norm final_norm_;
};

}  // namespace blockdraft
