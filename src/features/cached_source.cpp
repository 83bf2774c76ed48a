#include "features/cached_source.h"

namespace blockdraft {
namespace {

class CachingProducer final : public FeatureProducer {
 public:
  CachingProducer(std::unique_ptr<FeatureProducer> inner, FeatureCache& cache)
      : inner_(std::move(inner)), cache_(cache) {}

  Tensor produce(const BatchTables& tables, std::optional<int64_t> group) override {
    if (Tensor kept = group ? cache_.find(*group, tables.shape.tokens) : Tensor(); kept.defined()) return kept;
    Tensor features = inner_->produce(tables, group);
    if (group) unsaved_ = {*group, features};
    return features;
  }

  Tensor produce_part(const RowPart& part) override { return inner_->produce_part(part); }

  void after_send() override {
    inner_->after_send();
    if (const auto unsaved = std::exchange(unsaved_, {})) cache_.keep(unsaved->first, unsaved->second);
  }

  void capture(const BatchShape& shape, GraphPool pool) override { inner_->capture(shape, pool); }

 private:
  std::unique_ptr<FeatureProducer> inner_;
  FeatureCache& cache_;
  std::optional<std::pair<int64_t, Tensor>> unsaved_;  // a group and its features
};

class CachedSource final : public FeatureSource {
 public:
  CachedSource(std::unique_ptr<FeatureSource> inner, std::unique_ptr<FeatureCache> cache)
      : inner_(std::move(inner)), cache_(std::move(cache)) {}

  std::unique_ptr<FeatureProducer> producer(const ops::Backend& backend, const BatchShape& capacity,
                                            at::ScalarType dtype) const override {
    return std::make_unique<CachingProducer>(inner_->producer(backend, capacity, dtype), *cache_);
  }

  // All the rest is the inner source's.
  const TargetInfo& info() const override { return inner_->info(); }
  FeatureCost cost(const FeatureSpec& spec, int64_t tokens, ops::Precision precision, bool has_fp8) const override {
    return inner_->cost(spec, tokens, precision, has_fp8);
  }
  int64_t long_row_bytes(const FeatureSpec& spec, int64_t tokens, int64_t row_tokens,
                         ops::Precision precision) const override {
    return inner_->long_row_bytes(spec, tokens, row_tokens, precision);
  }
  Json fingerprint() const override { return inner_->fingerprint(); }
  void load(const Needs& needs, const Progress& progress) override { inner_->load(needs, progress); }
  void generate(const std::vector<Prompt>& prompts, const ReplySettings& settings, const OnReply& on_reply,
                const Batching& batching) const override {
    inner_->generate(prompts, settings, on_reply, batching);
  }
  RowPrediction predict(const Row& row) const override { return inner_->predict(row); }
  void release_whole_target() override { inner_->release_whole_target(); }
  Vocabulary vocabulary(const ops::Backend& backend) const override { return inner_->vocabulary(backend); }

 private:
  std::unique_ptr<FeatureSource> inner_;
  std::unique_ptr<FeatureCache> cache_;
};

}  // namespace

std::unique_ptr<FeatureSource> cached_source(std::unique_ptr<FeatureSource> inner,
                                             std::unique_ptr<FeatureCache> cache) {
  return std::make_unique<CachedSource>(std::move(inner), std::move(cache));
}

}  // namespace blockdraft
