#include "features/target_source.h"

#include <future>
#include <map>

#include <ATen/ops/cat.h>

#include "base/checksum.h"
#include "base/safetensors.h"
#include "features/device_producer.h"
#include "generate/cached_target.h"
#include "ops/loss/head.h"
#include "target/cost.h"
#include "target/formats/adapter.h"

namespace blockdraft {
namespace {

constexpr int64_t kHeadRows = 512;
constexpr int32_t kTrunk = 0;
constexpr int32_t kBranch = 1;

/// Two sequences with states and windows of their own. In full layers they have the same pages, and the trunk goes on
/// over a branch's keys.
CacheSize cache_for_long_rows(const TargetConfig& target, int64_t tokens, int64_t pass_tokens) {
  CacheSize size = CacheSize::for_one_sequence(target, tokens, pass_tokens);
  size.sequences = 2;
  size.window_pages *= 2;
  return size;
}

class TargetSource final : public FeatureSource {
 public:
  /// Without a folder the weights are drawn from the seed.
  TargetSource(TargetConfig config, std::optional<Path> folder, uint64_t seed)
      : config_(std::move(config)), folder_(std::move(folder)), seed_(seed) {}

  const TargetInfo& info() const override { return config_; }

  FeatureCost cost(const FeatureSpec& spec, int64_t tokens, ops::Precision precision, bool has_fp8) const override {
    const ops::Precision held = held_precision(config_, precision, has_fp8);
    const TargetCost& tapped = cost_of(held, spec.depth(config_), tokens);
    return {.weight_bytes = tapped.layer_bytes,
            .replying_weight_bytes = cost_of(held, config_.layers, tokens).layer_bytes,
            .activation_bytes = tapped.activation_bytes,
            .gemm_flops = tapped.gemm_flops,
            .mixing_flops = tapped.mixing_flops};
  }

  /// Its parts are no graphs, so they have activations of their own. Each attention layer gathers the row's keys.
  int64_t long_row_bytes(const FeatureSpec& spec, int64_t tokens, int64_t row_tokens,
                         ops::Precision precision) const override {
    const KvGroup sliding = config_.kv_group(/*sliding=*/true);
    const int64_t keys =
        row_tokens * config_.kv_group(/*sliding=*/false).width() + (sliding.window + tokens) * sliding.width();
    const int64_t elements = tokens * spec.width(config_) + 2 * keys;
    return CacheCosts(config_, nullptr, precision).of(cache_for_long_rows(config_, row_tokens, tokens)) +
           cost_of(precision, spec.depth(config_), tokens).activation_bytes + elements * ops::element_bytes(precision);
  }

  Json fingerprint() const override {
    if (!folder_) return {{"seed", seed_}};
    Json parts = {{"weights", model_fingerprint(*folder_)},
                  {"config", concat(std::hex, checksum(read_json(*folder_ / "config.json").dump()))}};
    if (Adapter::is_in(*folder_)) parts["adapter"] = Adapter::fingerprint(*folder_);
    return parts;
  }

  const TargetConfig* config() const override { return &config_; }

  const LayerCosts& layer_costs(int64_t tokens, ops::Precision precision, bool has_fp8) const override {
    return layer_costs_.try_emplace({precision, has_fp8, tokens}, config_, precision, has_fp8, tokens).first->second;
  }

  /// Loads onto all devices at once. The first target worker's reports its progress, and is the one that can be whole.
  void load(const Needs& needs, const Progress& progress) override {
    TORCH_CHECK(needs.long_row == 0 || needs.batch_tokens < needs.long_row,
                "A long row must be longer than `batch_tokens`");
    spec_ = needs.spec;
    batch_tokens_ = needs.batch_tokens;
    long_row_ = needs.long_row;
    cuts_ = needs.cuts;
    first_ = needs.target_workers.front().get();
    if (needs.loaded != nullptr) take_over(std::exchange(*needs.loaded, {}), needs);
    std::vector<std::future<void>> others;
    for (const ops::SharedBackend& backend : needs.target_workers) {
      const auto [entry, is_new] = targets_.try_emplace(backend.get());
      if (!is_new || backend.get() == first_) continue;
      others.push_back(std::async(std::launch::async, [this, backend, &target = entry->second] {
        target = load_target(backend, spec_.depth(config_), no_progress);
      }));
    }
    for (const ops::SharedBackend& backend : needs.drafter_workers) {
      if (sharing_target(*backend) != targets_.end()) continue;
      const auto [entry, is_new] = vocabularies_.try_emplace(backend.get());
      if (!is_new) continue;
      others.push_back(std::async(std::launch::async, [this, backend, &vocabulary = entry->second] {
        const c10::DeviceGuard guard(backend->device());
        vocabulary =
            folder_ ? load_vocabulary(*folder_, config_, *backend) : random_vocabulary(config_, *backend, seed_);
      }));
    }
    if (std::optional<Target>& first = targets_.at(first_); !first) {
      first = load_target(needs.target_workers.front(), needs.whole_target ? config_.layers : spec_.depth(config_),
                          progress);
    }
    for (auto& other : others) other.get();
  }

  void generate(const std::vector<Prompt>& prompts, const ReplySettings& settings, const OnReply& on_reply,
                const Batching& batching) const override {
    const c10::DeviceGuard guard(first_->device());
    generate_replies(*targets_.at(first_), prompts, settings, on_reply, batching);
  }

  RowPrediction predict(const Row& row) const override {
    const c10::DeviceGuard guard(first_->device());
    const Target& target = *targets_.at(first_);
    const int64_t after_prompt = std::ssize(row.tokens) - std::ssize(row.prompt());
    const TargetOutput output =
        std::ssize(row.tokens) > batch_tokens_ ? end_of_long_row(target, row) : whole_row(target, row);
    const Tensor predicting = output.final_hidden.slice(0, -1 - after_prompt);
    return {output.taps, ops::head_argmax(*first_, predicting, target.vocabulary().head, kHeadRows).cpu()};
  }

  void release_whole_target() override { targets_.at(first_)->truncate(spec_.depth(config_)); }

  Vocabulary vocabulary(const ops::Backend& backend) const override {
    const auto shared = sharing_target(backend);
    return shared != targets_.end() ? shared->second->vocabulary() : vocabularies_.at(&backend);
  }

  std::unique_ptr<FeatureProducer> producer(const ops::Backend& backend, const BatchShape& capacity,
                                            at::ScalarType dtype) const override {
    const Target& target = *targets_.at(&backend);
    const int64_t tap_width = std::ssize(spec_.taps) * config_.hidden;
    const auto compute = [=, this, &target](const BatchTables& tables, const Tensor& features,
                                            const Graph::Switch& on_switch) {
      const TargetOutput output = target.forward(
          tables.tokens, tables.packing, {spec_.taps, spec_.final_hidden, features.slice(1, 0, tap_width)}, on_switch);
      if (spec_.final_hidden) features.slice(1, tap_width).copy_(output.final_hidden);
    };
    const auto cached =
        long_row_ > 0 ? std::make_shared<CachedTarget>(target, cache_for_long_rows(config_, long_row_, batch_tokens_))
                      : nullptr;
    for (const StageCaches& caches : cached ? std::span(cached->stages()) : std::span<const StageCaches>()) {
      for (const bool sliding : {false, true}) caches.layers(sliding).key_values.zero_();  // warming up reads them
    }
    const auto compute_part = [=, this](const RowPart& part, const Tensor& features) {
      if (part.fork == part.start) cached->copy_states(kTrunk, kBranch);
      const TargetOutput output =
          cached->extend({part.tokens, part.fork ? kBranch : kTrunk, static_cast<int32_t>(part.start)},
                         {spec_.taps, spec_.final_hidden});
      features.slice(1, 0, tap_width).copy_(output.taps);
      if (spec_.final_hidden) features.slice(1, tap_width).copy_(output.final_hidden);
    };
    return std::make_unique<DeviceProducer>(capacity, spec_.width(config_), backend.tensor_options().dtype(dtype),
                                            compute, compute_part);
  }

 private:
  using Targets = std::map<const ops::Backend*, std::optional<Target>>;

  /// A plan asks thousands of times, and one answer lists every expert of every layer.
  const TargetCost& cost_of(ops::Precision precision, int64_t layers, int64_t tokens) const {
    const auto [entry, is_new] = costs_.try_emplace({precision, layers, tokens});
    if (is_new) entry->second = target_cost(config_, precision, layers, tokens);
    return entry->second;
  }

  /// Of a worker's target, up to `layers`.
  Cut cut_for(const ops::SharedBackend& backend, int64_t layers) const {
    const auto known = cuts_.find(backend.get());
    Cut cut = known != cuts_.end() ? known->second : Cut{{backend, {0, config_.layers}}};
    std::erase_if(cut, [&](const StageSpec& stage) { return stage.layers.first >= layers; });
    cut.back().layers.end = std::min(cut.back().layers.end, layers);
    return cut;
  }

  TargetOutput whole_row(const Target& target, const Row& row) const {
    PackedRows packed;
    packed.append(row);
    const BatchTables tables = make_tables(packed, {}, 1, 0, first_->device());
    return target.forward(tables.tokens, tables.packing, {spec_.taps, /*final_hidden=*/true});
  }

  /// From the part that holds the prompt's last token on.
  TargetOutput end_of_long_row(const Target& target, const Row& row) const {
    const auto length = std::ssize(row.tokens);
    CachedTarget cached(target, CacheSize::for_one_sequence(config_, length, batch_tokens_));
    std::vector<Tensor> taps;
    std::vector<Tensor> final_hidden;
    for (int64_t start = 0; start < length; start += batch_tokens_) {
      const Tokens part = Tokens(row.tokens).subspan(start, std::min(batch_tokens_, length - start));
      const TargetOutput output =
          cached.extend({part, 0, static_cast<int32_t>(start)}, {spec_.taps, /*final_hidden=*/true});
      if (start + batch_tokens_ < std::ssize(row.prompt())) continue;
      taps.push_back(output.taps);
      final_hidden.push_back(output.final_hidden);
    }
    return {at::cat(taps), at::cat(final_hidden)};
  }

  void take_over(std::vector<Target> loaded, const Needs& needs) {
    for (Target& target : loaded) {
      for (const ops::SharedBackend& backend : needs.target_workers) {
        if (targets_.contains(backend.get()) || !target.move_to(cut_for(backend, config_.layers))) continue;
        if (backend.get() != first_ || !needs.whole_target) target.truncate(spec_.depth(config_));
        targets_.emplace(backend.get(), std::move(target));
        break;
      }
    }
  }

  Target load_target(const ops::SharedBackend& backend, int64_t layers, const Progress& progress) const {
    const Cut cut = cut_for(backend, layers);
    return folder_ ? Target::load(*folder_, cut, progress) : Target::random(config_, cut, seed_);
  }

  /// A target whose vocabulary a drafter on `backend` can use as it is.
  Targets::const_iterator sharing_target(const ops::Backend& backend) const {
    return std::ranges::find_if(targets_, [&](const auto& entry) {
      return entry.first->device() == backend.device() && entry.first->dtype() == backend.dtype();
    });
  }

  TargetConfig config_;
  std::optional<Path> folder_;
  uint64_t seed_;
  mutable std::map<std::tuple<ops::Precision, int64_t, int64_t>, TargetCost> costs_;
  mutable std::map<std::tuple<ops::Precision, bool, int64_t>, LayerCosts> layer_costs_;

  FeatureSpec spec_;
  int64_t batch_tokens_ = 0;
  int64_t long_row_ = 0;
  const ops::Backend* first_ = nullptr;
  Cuts cuts_;
  Targets targets_;
  std::map<const ops::Backend*, Vocabulary> vocabularies_;  // for drafters that share none with a target
};

}  // namespace

std::unique_ptr<FeatureSource> open_target_source(const Path& folder) {
  return std::make_unique<TargetSource>(TargetConfig::read(folder), folder, 0);
}

std::unique_ptr<FeatureSource> random_target_source(TargetConfig config, uint64_t seed) {
  return std::make_unique<TargetSource>(std::move(config), std::nullopt, seed);
}

}  // namespace blockdraft
