#include "train/run/backends.h"

#include "base/transfer.h"

namespace blockdraft {

Backends::Backends(const Plan& plan, const TrainSettings& settings) {
  const auto backend_for = [&](at::Device device, ops::Precision precision, bool may_share = true) {
    const Card& card = std::ranges::find(plan.devices, device, &DevicePlan::device)->card;
    const std::string kind = concat(card.name, ", ", settings.kernels);
    std::shared_ptr<kernels::Tuner> tuner;
    for (const auto& [known_kind, backend] : distinct_) {
      if (may_share && backend->device() == device && backend->precision() == precision) return backend;
      if (known_kind == kind) tuner = backend->tuner();
    }
    const ops::BackendOptions options{precision, ops::parse_kernels(settings.kernels), settings.cache_dir};
    return distinct_.emplace_back(kind, std::make_shared<ops::Backend>(device, options, tuner)).backend;
  };
  for (const at::Device device : std::span(plan.target_devices).first(plan.whole_targets())) {
    of_targets_.push_back(backend_for(device, plan.target_precision));
  }
  for (const CutTarget& target : plan.cut_targets) {
    Cut cut;
    for (size_t stage = 0; stage < target.devices.size(); ++stage) {
      cut.push_back({backend_for(target.devices[stage], plan.target_precision, /*may_share=*/stage > 0),
                     target.layers[stage], settings.host_staging});
    }
    of_targets_.insert(of_targets_.end(), target.workers, cut[0].backend);
    cuts_.emplace(cut[0].backend.get(), cut);
  }
  for (const at::Device device : plan.drafter_devices) of_drafters_.push_back(backend_for(device, plan.precision));
}

Json Backends::choices() const {
  Json choices = Json::object();
  for (const auto& [kind, backend] : distinct_) choices[kind] = backend->tuner()->choices();
  return choices;
}

void Backends::adopt(const Json& choices) const {
  const Config by_kind(choices, "The run's choices of kernels");
  for (const auto& [kind, backend] : distinct_) backend->tuner()->adopt(by_kind.get(kind, kernels::Tuner::Choices()));
}

void Backends::freeze() const {
  for (const Entry& entry : distinct_) entry.backend->tuner()->freeze();
}

Json Backends::paths() const {
  Json paths = Json::object();
  for (const Entry& entry : distinct_) paths.update(entry.backend->paths());
  return paths;
}

bool Backends::all_fused() const {
  return std::ranges::all_of(
      distinct_, [](const Entry& entry) { return entry.backend->device().is_cpu() || entry.backend->all_fused(); });
}

MemoryUse Backends::memory() const {
  MemoryUse most;
  for (const Entry& entry : distinct_) {
    const MemoryUse use = memory_use(entry.backend->device());
    most = {std::max(most.reserved, use.reserved), std::max(most.peak_reserved, use.peak_reserved)};
  }
  return most;
}

void Backends::reset_memory() const {
  for (const Entry& entry : distinct_) {
    synchronize_device(entry.backend->device());
    release_cached_memory(entry.backend->device());
    reset_peak_memory(entry.backend->device());
  }
}

}  // namespace blockdraft
