// Consecutive layers of a target on one device. A target has one stage unless it is cut over several devices.
#pragma once

#include "base/multi_device/device_chain.h"
#include "target/weights.h"

namespace blockdraft {

/// Layers [first, end).
struct LayerRange {
  int64_t first = 0;
  int64_t end = 0;

  bool operator==(const LayerRange&) const = default;
  int64_t size() const { return end - first; }
  bool contains(int64_t layer) const { return first <= layer && layer < end; }
};

/// The config of a model that has only these layers, from which their costs and caches follow.
TargetConfig with_only(LayerRange layers, TargetConfig config);

struct StageSpec {
  ops::SharedBackend backend;
  LayerRange layers;
  bool host_staging = false;  // if any stage asks for it, all copies between stages go through the host
};

/// The stages of a target, in order. Their backends have one precision and one type of device.
using Cut = std::vector<StageSpec>;

/// As Backend::runs_capturable, for work on all of `backends`.
bool runs_capturable(std::span<const ops::SharedBackend> backends, const std::function<void()>& work);

struct OutputRequest {
  std::vector<int64_t> taps;  // layers after which to keep the residual stream, in any order
  bool final_hidden = false;  // without it the pass stops after the last tap
  Tensor taps_out;            // where to write the taps, with any row stride, if not to a new tensor
};

struct TargetOutput {
  Tensor taps;          // [tokens, taps * H]
  Tensor final_hidden;  // [tokens, H], after the final norm
};

class Stage {
 public:
  /// `on_layer` is told how many layers have been read.
  Stage(const TargetConfig& config, StageSpec spec, WeightSource& source, const std::function<void(int64_t)>& on_layer);

  const ops::SharedBackend& backend() const { return backend_; }
  void set_backend(ops::SharedBackend backend) { backend_ = std::move(backend); }
  LayerRange layers() const { return {first_layer_, first_layer_ + std::ssize(layers_)}; }
  /// Frees every layer from `end` on.
  void truncate(int64_t end);

  /// Runs its layers below `end`. It writes only the taps among them, and gives the final hidden state only if it
  /// ends the model.
  TargetOutput forward(int64_t end, Residual& stream, const Tensor& positions, TokenMixer& mixer,
                       const OutputRequest& request) const;

  /// The passes of a cut target take turns in each stage, which spreads them over all stages.
  DeviceLock& turn() const { return *turn_; }

 private:
  ops::SharedBackend backend_;
  int64_t first_layer_;
  std::vector<ops::Rotary> rotaries_;
  std::vector<Layer> layers_;
  ops::Norm final_norm_;  // if it has a weight
  std::shared_ptr<DeviceLock> turn_ = std::make_shared<DeviceLock>();
};

}  // namespace blockdraft
