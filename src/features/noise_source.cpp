#include "features/noise_source.h"

#include <map>

#include <ATen/ops/randn.h>

#include "features/device_producer.h"

namespace blockdraft {
namespace {

class NoiseSource final : public FeatureSource {
 public:
  NoiseSource(TargetConfig config, uint64_t seed) : config_(std::move(config)), seed_(seed) {}

  const TargetInfo& info() const override { return config_; }

  FeatureCost cost(const FeatureSpec& spec, int64_t tokens, ops::Precision precision, bool /*has_fp8*/) const override {
    return {.activation_bytes = tokens * spec.width(config_) * ops::element_bytes(precision)};
  }

  int64_t long_row_bytes(const FeatureSpec& /*spec*/, int64_t /*tokens*/, int64_t /*row_tokens*/,
                         ops::Precision /*precision*/) const override {
    return 0;
  }

  Json fingerprint() const override { return {{"seed", seed_}}; }

  void load(const Needs& needs, const Progress& /*progress*/) override {
    width_ = needs.spec.width(config_);
    for (const ops::SharedBackend& backend : needs.drafter_workers) {
      const c10::DeviceGuard guard(backend->device());
      if (!vocabularies_.contains(backend.get()))
        vocabularies_[backend.get()] = random_vocabulary(config_, *backend, seed_);
    }
  }

  void generate(const std::vector<Prompt>& /*prompts*/, const ReplySettings& /*settings*/, const OnReply& /*on_reply*/,
                const Batching& /*batching*/) const override {
    throw std::logic_error("Noise has no target to write replies");
  }

  RowPrediction predict(const Row& /*row*/) const override { throw std::logic_error("Noise has no target to predict"); }

  void release_whole_target() override {}

  Vocabulary vocabulary(const ops::Backend& backend) const override { return vocabularies_.at(&backend); }

  std::unique_ptr<FeatureProducer> producer(const ops::Backend& backend, const BatchShape& capacity,
                                            at::ScalarType dtype) const override {
    const at::TensorOptions options = backend.tensor_options().dtype(dtype);
    const auto copy = [noise = at::randn({capacity.tokens, width_}, options)](const Tensor& features) {
      features.copy_(noise.narrow(0, 0, features.size(0)));
    };
    return std::make_unique<DeviceProducer>(
        capacity, width_, options,
        [copy](const BatchTables& /*tables*/, const Tensor& features, const Graph::Switch& /*on_switch*/) {
          copy(features);
        },
        [copy](const RowPart& /*part*/, const Tensor& features) { copy(features); });
  }

 private:
  TargetConfig config_;
  uint64_t seed_;
  int64_t width_ = 0;
  std::map<const ops::Backend*, Vocabulary> vocabularies_;
};

}  // namespace

std::unique_ptr<FeatureSource> noise_source(TargetConfig config, uint64_t seed) {
  return std::make_unique<NoiseSource>(std::move(config), seed);
}

}  // namespace blockdraft
