#include "target/target.h"

#include <algorithm>
#include <future>
#include <utility>

#include <ATen/ops/scalar_tensor.h>

#include "target/formats/stored_weights.h"

namespace blockdraft {
namespace {

Cut on_one_device(const TargetConfig& config, ops::SharedBackend backend, std::optional<int64_t> layers) {
  return {{std::move(backend), {.end = std::min(layers.value_or(config.layers), config.layers)}}};
}

PeerLinks links_within(const Cut& cut) {
  std::vector<at::Device> devices;
  for (const StageSpec& stage : cut) devices.push_back(stage.backend->device());
  return {devices, devices, std::ranges::any_of(cut, &StageSpec::host_staging)};
}

/// The taps of `request` that a stage computes.
OutputRequest part_for(const Stage& stage, const OutputRequest& request) {
  OutputRequest part{.final_hidden = request.final_hidden};
  std::ranges::copy_if(request.taps, std::back_inserter(part.taps),
                       [&](int64_t tap) { return stage.layers().contains(tap); });
  return part;
}

}  // namespace

Vocabulary load_vocabulary(const Path& folder, const TargetConfig& config, const ops::Backend& backend) {
  StoredWeights source(folder, config, backend);
  return read_vocabulary(source, config, source.tied());
}

Vocabulary random_vocabulary(const TargetConfig& config, const ops::Backend& backend, uint64_t seed) {
  RandomWeights source(backend, seed);
  return read_vocabulary(source, config, config.tied_embeddings);
}

Target Target::load(const Path& folder, ops::SharedBackend backend, std::optional<int64_t> layers,
                    const Progress& progress) {
  const TargetConfig config = TargetConfig::read(folder);
  return {config, on_one_device(config, std::move(backend), layers), folder, 0, progress};
}

Target Target::load(const Path& folder, const Cut& cut, const Progress& progress) {
  return {TargetConfig::read(folder), cut, folder, 0, progress};
}

Target Target::random(const TargetConfig& config, ops::SharedBackend backend, uint64_t seed,
                      std::optional<int64_t> layers) {
  return random(config, on_one_device(config, std::move(backend), layers), seed);
}

Target Target::random(const TargetConfig& config, const Cut& cut, uint64_t seed) {
  return {config, cut, std::nullopt, seed, no_progress};
}

Target::Target(TargetConfig config, const Cut& cut, const std::optional<Path>& folder, uint64_t seed,
               const Progress& progress)
    : config_(std::move(config)), links_(links_within(cut)) {
  for (int64_t next = 0; const StageSpec& spec : cut) {
    TORCH_CHECK(spec.layers.first == std::exchange(next, spec.layers.end) && next <= config_.layers,
                "The stages of a cut must follow each other from layer 0");
  }
  const int64_t parts = cut.at(0).layers.size() + 1;
  const auto report = [&](int64_t done) { progress("Loading the target", done, parts); };
  const auto read = [&](const StageSpec& spec, WeightSource& source, bool tied) -> Stage {
    if (&spec != &cut.front()) return {config_, spec, source, [](int64_t /*done*/) {}};
    report(0);
    vocabulary_ = read_vocabulary(source, config_, tied);
    if (config_.normed_embedding) {
      embedding_norm_ = WeightScope(source, config_.hidden, config_.final_norm).norm_without_gain(config_.hidden);
    }
    return {config_, spec, source, [&](int64_t done) { report(done + 1); }};
  };
  const auto load_stage = [&](const StageSpec& spec) {
    const c10::DeviceGuard guard(spec.backend->device());
    if (!folder) {
      RandomWeights source(*spec.backend, seed, /*packs_experts=*/config_.packed_expert_bytes > 0);
      return read(spec, source, config_.tied_embeddings);
    }
    StoredWeights source(*folder, config_, *spec.backend);
    return read(spec, source, source.tied());
  };
  std::vector<std::future<Stage>> later;
  for (const StageSpec& spec : std::span(cut).subspan(1)) {
    later.push_back(std::async(std::launch::async, load_stage, std::cref(spec)));
  }
  stages_.push_back(load_stage(cut.front()));
  for (std::future<Stage>& stage : later) stages_.push_back(stage.get());
}

void Target::truncate(int64_t end) {
  while (stages_.size() > 1 && stages_.back().layers().first >= end) stages_.pop_back();
  stages_.back().truncate(end);
}

bool Target::move_to(const Cut& cut) {
  const auto is_alike = [](const Stage& stage, const StageSpec& spec) {
    return stage.layers() == spec.layers && stage.backend()->device() == spec.backend->device() &&
           stage.backend()->precision() == spec.backend->precision();
  };
  if (!std::ranges::equal(stages_, cut, is_alike)) return false;
  for (size_t stage = 0; stage < cut.size(); ++stage) stages_[stage].set_backend(cut[stage].backend);
  links_ = links_within(cut);
  return true;
}

std::vector<ops::SharedBackend> Target::backends() const {
  std::vector<ops::SharedBackend> backends;
  std::ranges::transform(stages_, std::back_inserter(backends), &Stage::backend);
  return backends;
}

std::vector<c10::Stream> Target::new_streams() const {
  std::vector<at::Device> devices;
  std::ranges::transform(backends(), std::back_inserter(devices), &ops::Backend::device);
  return blockdraft::new_streams(devices);
}

TargetOutput Target::forward(const Tensor& tokens, const ops::Packing& packing, const OutputRequest& request,
                             const Graph::Switch& on_switch) const {
  std::optional<PackedMixer> mixer;
  const auto mixer_for = [&](int64_t stage, const DeviceChain::Bring& bring) -> TokenMixer& {
    return mixer.emplace(*stages_[stage].backend(), ops::Packing{bring(packing.positions), bring(packing.row_bounds)});
  };
  return forward(tokens, packing.positions, mixer_for, request, on_switch);
}

TargetOutput Target::forward(const Tensor& tokens, const Tensor& positions, const MixerFor& mixer_for,
                             const OutputRequest& request, const Graph::Switch& on_switch) const {
  const int64_t depth = depth_for(request);
  Residual stream = embed(tokens);
  if (stages_.size() > 1) return forward_in_stages(std::move(stream), positions, mixer_for, request, on_switch);
  return stages_.front().forward(depth, stream, positions, mixer_for(0, std::identity()), request);
}

int64_t Target::depth_for(const OutputRequest& request) const {
  int64_t depth = request.final_hidden ? config_.layers : 0;
  for (const int64_t tap : request.taps) {
    require(0 <= tap && tap < config_.layers, "Layer ", tap, " cannot be tapped: the target's are 0 to ",
            config_.layers - 1, ".");
    depth = std::max(depth, tap + 1);
  }
  const int64_t loaded = stages_.back().layers().end;
  TORCH_CHECK(depth <= loaded, "The pass needs ", depth, " layers, and ", loaded, " are loaded");
  return depth;
}

// The stream goes from stage to stage. The later stages keep their outputs, and the first device fetches them at the
// end.
TargetOutput Target::forward_in_stages(Residual stream, const Tensor& positions, const MixerFor& mixer_for,
                                       const OutputRequest& request, const Graph::Switch& on_switch) const {
  const int64_t depth = depth_for(request);
  const at::Device first_device = backend()->device();
  DeviceChain chain(first_device, links_, on_switch);
  chain.move_to(first_device, &stages_.front().turn(), [](const DeviceChain::Bring& /*bring*/) {});
  TargetOutput output = stages_.front().forward(depth, stream, positions, mixer_for(0, std::identity()), request);

  std::vector<TargetOutput> later;
  for (int64_t index = 1; index < std::ssize(stages_) && stages_[index].layers().first < depth; ++index) {
    const Stage& stage = stages_[index];
    TokenMixer* mixer = nullptr;
    Tensor own_positions;
    chain.move_to(stage.backend()->device(), &stage.turn(), [&](const DeviceChain::Bring& bring) {
      stream = {bring(stream.sum), bring(stream.update)};
      own_positions = bring(positions);
      mixer = &mixer_for(index, bring);
    });
    later.push_back(stage.forward(depth, stream, own_positions, *mixer, part_for(stage, request)));
  }
  chain.move_to(first_device, nullptr, [&](const DeviceChain::Bring& bring) {
    for (TargetOutput& part : later) part = {bring(part.taps), bring(part.final_hidden)};
  });

  const auto columns = [&](const Tensor& taps, int64_t tap) {
    return taps.narrow(1, tap * config_.hidden, config_.hidden);
  };
  for (size_t part = 0; part < later.size(); ++part) {
    const LayerRange layers = stages_[part + 1].layers();
    for (int64_t tap = 0, own = 0; tap < std::ssize(request.taps); ++tap) {
      if (layers.contains(request.taps[tap])) columns(output.taps, tap).copy_(columns(later[part].taps, own++));
    }
    output.final_hidden = later[part].final_hidden;
  }
  return output;
}

Residual Target::embed(const Tensor& tokens) const {
  const Tensor rows = vocabulary_.embedding.index_select(0, tokens);
  if (config_.embedding_scale != 1) rows.mul_(at::scalar_tensor(config_.embedding_scale, rows.scalar_type()).item());
  return {.sum =
              embedding_norm_.weight.defined() ? ops::add_rms_norm(*backend(), rows, {}, embedding_norm_).out : rows};
}

Tensor Target::logits(const Tensor& final_hidden) const {
  return vocabulary_.cap.apply(ops::linear(*backend(), final_hidden, vocabulary_.head));
}

}  // namespace blockdraft
