#include "train/plan/placement.h"

#include <algorithm>

namespace blockdraft {
namespace {

using Devices = std::vector<at::Device>;

/// Less any that has under half the free memory of another: someone else is probably using it.
Devices free_gpus(const Machine& machine) {
  Devices all;
  while (std::ssize(all) < machine.gpus()) all.emplace_back(at::kCUDA, all.size());
  int64_t most = 0;
  for (const at::Device device : all) most = std::max(most, machine.card(device).free_bytes);
  std::erase_if(all, [&](at::Device device) { return machine.card(device).free_bytes < most / 2; });
  return all;
}

Placement named_placement(const TrainSettings& settings, const Machine& machine, int64_t processes) {
  const auto named = [&](const char* setting, const TrainSettings::List<std::string>& names) {
    require(!names || !names->empty(), flag_of(setting), " names no device.");
    Devices devices;
    if (names) std::ranges::transform(*names, std::back_inserter(devices), std::bind_front(&Machine::find, &machine));
    if (!names && settings.device) devices = {machine.find(*settings.device)};
    return devices;
  };
  // A role that is not named gets the GPUs that the other leaves, or else shares the other's first device.
  const auto beside = [&](const Devices& taken) {
    Devices left = taken[0].is_cpu() || processes > 1 ? Devices() : free_gpus(machine);
    std::erase_if(left, [&](at::Device device) { return std::ranges::count(taken, device) > 0; });
    return left.empty() ? Devices{taken[0]} : left;
  };
  Placement placement{named("target_devices", settings.target_devices),
                      named("drafter_devices", settings.drafter_devices)};
  if (placement.targets.empty()) placement.targets = beside(placement.drafters);
  if (placement.drafters.empty()) placement.drafters = beside(placement.targets);
  require(processes == 1 || placement.drafters.size() == 1,
          "Under torchrun each process has one drafter worker, so --drafter-devices must name one device.");
  return placement;
}

}  // namespace

std::vector<Placement> candidate_placements(const TrainSettings& settings, int64_t accumulate, const Machine& machine,
                                            int64_t processes) {
  if (settings.device || settings.target_devices || settings.drafter_devices) {
    return {named_placement(settings, machine, processes)};
  }
  const Devices all = free_gpus(machine);
  if (all.empty()) return {{{at::kCPU}, {at::kCPU}}};
  if (processes > 1) return {{{all[0]}, {all[0]}}};
  const auto drafters = std::min(accumulate, std::ssize(all));  // any more would only wait
  std::vector<Placement> placements{{all, {all.end() - drafters, all.end()}}};
  for (auto split = std::max(all.begin() + 1, all.end() - drafters); split < all.end(); ++split) {
    placements.push_back({{all.begin(), split}, {split, all.end()}});
  }
  return placements;
}

}  // namespace blockdraft
