// The frozen model, on one device or cut between its layers over several.
#pragma once

#include <optional>
#include <vector>

#include "base/progress.h"
#include "ops/packing.h"
#include "target/stage.h"

namespace blockdraft {

/// For a device that holds a drafter and no target.
Vocabulary load_vocabulary(const Path& folder, const TargetConfig& config, const ops::Backend& backend);
Vocabulary random_vocabulary(const TargetConfig& config, const ops::Backend& backend, uint64_t seed);

/// Holds only weights, so any number of threads may run it at once. Its inputs, outputs and vocabulary are on the first
/// stage's device. A pass is in one stage at a time, so a cut target needs as many passes at once as it has stages.
class Target {
 public:
  /// Gives the mixer for a stage's layers, and brings over whatever that reads of the first device's tensors.
  using MixerFor = std::function<TokenMixer&(int64_t stage, const DeviceChain::Bring& bring)>;

  /// `layers` limits how many are loaded, from the first.
  static Target load(const Path& folder, ops::SharedBackend backend, std::optional<int64_t> layers = {},
                     const Progress& progress = no_progress);
  /// All stages load at once, and the first reports its progress.
  static Target load(const Path& folder, const Cut& cut, const Progress& progress = no_progress);
  static Target random(const TargetConfig& config, ops::SharedBackend backend, uint64_t seed,
                       std::optional<int64_t> layers = {});
  static Target random(const TargetConfig& config, const Cut& cut, uint64_t seed);

  /// Frees every layer from `end` on.
  void truncate(int64_t end);

  /// Runs on the backends of `cut` from now on, if that has the same layers, devices and precision. Says whether it
  /// does.
  bool move_to(const Cut& cut);

  /// tokens [tokens] int32. Rows never see each other.
  TargetOutput forward(const Tensor& tokens, const ops::Packing& packing, const OutputRequest& request,
                       const Graph::Switch& on_switch = Graph::switch_now) const;
  /// With mixers deciding what each token sees. positions [tokens] int32 serve only the rotary embedding.
  TargetOutput forward(const Tensor& tokens, const Tensor& positions, const MixerFor& mixer_for,
                       const OutputRequest& request, const Graph::Switch& on_switch = Graph::switch_now) const;

  Residual embed(const Tensor& tokens) const;

  const TargetConfig& config() const { return config_; }
  const Vocabulary& vocabulary() const { return vocabulary_; }
  /// [rows, H] -> [rows, V]
  Tensor logits(const Tensor& final_hidden) const;

  const std::vector<Stage>& stages() const { return stages_; }
  /// That of the first stage.
  const ops::SharedBackend& backend() const { return stages_.front().backend(); }
  std::vector<ops::SharedBackend> backends() const;
  /// Between any two of its devices.
  const PeerLinks& links() const { return links_; }
  /// A stream on each of its devices. A thread whose passes are to overlap with another's makes them current.
  std::vector<c10::Stream> new_streams() const;

 private:
  /// Without a folder the weights are drawn from the seed.
  Target(TargetConfig config, const Cut& cut, const std::optional<Path>& folder, uint64_t seed,
         const Progress& progress);

  /// How many layers must run.
  int64_t depth_for(const OutputRequest& request) const;
  TargetOutput forward_in_stages(Residual stream, const Tensor& positions, const MixerFor& mixer_for,
                                 const OutputRequest& request, const Graph::Switch& on_switch) const;

  TargetConfig config_;
  Vocabulary vocabulary_;
  ops::Norm embedding_norm_;  // if it has a weight
  std::vector<Stage> stages_;
  PeerLinks links_;
};

}  // namespace blockdraft
