#include "features/server/server_source.h"

#include <ATen/ops/cat.h>

#include "base/checksum.h"
#include "base/transfer.h"
#include "features/server/checks.h"
#include "features/server/producer.h"
#include "ops/loss/head.h"

namespace blockdraft {
namespace {

constexpr int64_t kHeadRows = 512;

class ServerSource final : public FeatureSource {
 public:
  ServerSource(Path folder, TargetInfo target, ReadAhead* rows)
      : folder_(std::move(folder)), target_(std::move(target)), rows_(rows) {}

  const TargetInfo& info() const override { return target_; }

  /// The final norm has two copies of its input in fp32.
  FeatureCost cost(const FeatureSpec& spec, int64_t tokens, ops::Precision /*precision*/,
                   bool /*has_fp8*/) const override {
    return {.activation_bytes = spec.final_hidden ? 2 * tokens * target_.hidden * int64_t{sizeof(float)} : 0};
  }

  int64_t long_row_bytes(const FeatureSpec& /*spec*/, int64_t /*tokens*/, int64_t /*row_tokens*/,
                         ops::Precision /*precision*/) const override {
    return 0;
  }

  Json fingerprint() const override {
    return {{"vocabulary", StoredVocabulary(folder_, target_).fingerprint()},
            {"config", concat(std::hex, checksum(read_json(folder_ / "config.json").dump()))}};
  }

  void load(const Needs& needs, const Progress& progress) override {
    TORCH_CHECK(rows_ != nullptr, "This source is only for planning");
    spec_ = needs.spec;
    first_ = needs.drafter_workers.front().get();
    const StoredVocabulary stored(folder_, target_);
    if (rows_->layout().has_final_state) {
      norm_ = fit_final_norm(Probe::of(rows_->client(), 0, target_, rows_->layout()), stored, target_, spec_);
    }
    const auto report = [&](int64_t done) {
      progress("Loading the vocabulary", done, std::ssize(needs.drafter_workers));
    };
    int64_t done = 0;
    for (const ops::SharedBackend& backend : needs.drafter_workers) {
      report(done++);
      const c10::DeviceGuard guard(backend->device());
      if (!vocabularies_.contains(backend.get())) vocabularies_[backend.get()] = stored.load(*backend);
      synchronize_device(backend->device());  // other streams will read it
    }
    report(done);
  }

  void generate(const std::vector<Prompt>& prompts, const ReplySettings& settings, const OnReply& on_reply,
                const Batching& batching) const override {
    check_request(target_, prompts, settings);
    rows_->client().generate(prompts, settings, on_reply, batching.on_step);
  }

  RowPrediction predict(const Row& row) const override {
    ServerClient& client = rows_->client();
    const Tensor states = receive_row(client, client.request(row.tokens), row.tokens, rows_->layout()).states;
    std::vector<Tensor> taps;
    for (const int64_t index : rows_->layout().of_taps) taps.push_back(states.select(1, index));
    if (!rows_->layout().has_final_state) return {.taps = at::cat(taps, 1)};

    const c10::DeviceGuard guard(first_->device());
    const int64_t after_prompt = std::ssize(row.tokens) - std::ssize(row.prompt());
    const Tensor predicting =
        norm_.apply(states.select(1, -1).slice(0, -1 - after_prompt)).to(first_->tensor_options());
    return {at::cat(taps, 1), ops::head_argmax(*first_, predicting, vocabularies_.at(first_).head, kHeadRows).cpu()};
  }

  void release_whole_target() override {}

  Vocabulary vocabulary(const ops::Backend& backend) const override { return vocabularies_.at(&backend); }

  std::unique_ptr<FeatureProducer> producer(const ops::Backend& backend, const BatchShape& capacity,
                                            at::ScalarType dtype) const override {
    return server_producer(*rows_, spec_.final_hidden ? std::optional(norm_) : std::nullopt, capacity.tokens,
                           backend.device(), dtype);
  }

 private:
  Path folder_;
  TargetInfo target_;
  ReadAhead* rows_;

  FeatureSpec spec_;
  FinalNorm norm_;
  const ops::Backend* first_ = nullptr;
  std::map<const ops::Backend*, Vocabulary> vocabularies_;
};

}  // namespace

std::unique_ptr<FeatureSource> server_source(Path folder, TargetInfo target, ReadAhead* rows) {
  return std::make_unique<ServerSource>(std::move(folder), std::move(target), rows);
}

}  // namespace blockdraft
