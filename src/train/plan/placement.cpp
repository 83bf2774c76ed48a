#include "train/plan/placement.h"

#include <algorithm>
#include <bit>

#include "base/arithmetic.h"
#include "target/cost.h"

namespace blockdraft {
namespace {

constexpr int64_t kMostStages = 16;
constexpr double kMostShareOfWeights = 0.95;    // of a GPU's free memory, beyond which a writer has no room at all
constexpr double kWantedShareOfWeights = 0.75;  // in a cut target, which leaves its groups room for their caches

/// `count` GPUs from `first` on.
Devices gpus(int64_t first, int64_t count) {
  Devices devices;
  while (std::ssize(devices) < count) devices.emplace_back(at::kCUDA, first + std::ssize(devices));
  return devices;
}

/// Someone else is probably using a GPU that has under half the free memory of another.
Devices without_busy_gpus(const Machine& machine, Devices all) {
  int64_t most = 0;
  for (const at::Device device : all) most = std::max(most, machine.card(device).free_bytes);
  std::erase_if(all, [&](at::Device device) { return machine.card(device).free_bytes < most / 2; });
  return all;
}

/// Of this process's share of the machine's.
Devices free_gpus(const PlanInputs& inputs) {
  const Machine& machine = inputs.machine;
  const int64_t share = machine.gpus() / inputs.local_processes;
  return without_busy_gpus(machine, share > 0 ? gpus(inputs.local_rank * share, share) : gpus(0, machine.gpus()));
}

/// Any more would only wait. Under torchrun each process has one.
int64_t most_drafters(const PlanInputs& inputs, const Devices& all) {
  return inputs.processes > 1 ? 1 : std::min(inputs.config.accumulate, std::ssize(all));
}

bool names_devices(const TrainSettings& settings) {
  return settings.device || settings.target_devices || settings.drafter_devices;
}

Placement named_placement(const PlanInputs& inputs) {
  const TrainSettings& settings = inputs.settings;
  const auto find = std::bind_front(&Machine::find, &inputs.machine);
  const auto named = [&](const char* setting, const TrainSettings::List<std::string>& names) {
    require(!names || !names->empty(), flag_of(setting), " names no device.");
    return names.value_or(settings.device ? std::vector{*settings.device} : std::vector<std::string>());
  };
  // A role that is not named gets the GPUs that the other leaves, or else shares the other's first device.
  const auto beside = [&](const Devices& taken) {
    Devices left = taken[0].is_cpu() || inputs.processes > 1 ? Devices() : free_gpus(inputs);
    std::erase_if(left, [&](at::Device device) { return std::ranges::count(taken, device) > 0; });
    return left.empty() ? Devices{taken[0]} : left;
  };
  Placement placement;
  Devices of_targets;
  for (const std::string& name : named("target_devices", settings.target_devices)) {
    const Devices stages = settings.target_devices ? parse_stages(name, find) : Devices{find(name)};
    stages.size() == 1 ? placement.targets.push_back(stages[0]) : placement.cut_targets.push_back(stages);
    of_targets.insert(of_targets.end(), stages.begin(), stages.end());
  }
  for (const std::string& name : named("drafter_devices", settings.drafter_devices)) {
    require(name.find('+') == std::string::npos || !settings.drafter_devices,
            "A drafter cannot be cut over devices. Put commas between those of --drafter-devices.");
    placement.drafters.push_back(find(name));
  }
  if (of_targets.empty()) placement.targets = beside(placement.drafters);
  if (placement.drafters.empty()) placement.drafters = beside(of_targets);
  require(inputs.processes == 1 || placement.drafters.size() == 1,
          "Under torchrun each process has one drafter worker, so --drafter-devices must name one device.");
  return placement;
}

/// With a worker for each stage, for every second one, and so on.
void add_with_fewer_workers(Placement placement, std::vector<Placement>& placements) {
  size_t stages = 1;
  for (const Devices& cut : placement.cut_targets) stages = std::max(stages, cut.size());
  for (size_t each = 1; each <= std::bit_ceil(stages); each *= 2) {
    placement.stages_per_worker = static_cast<int64_t>(each);
    placements.push_back(placement);
  }
}

/// In order, with sizes that differ by one at most.
std::vector<Devices> in_groups(std::span<const at::Device> devices, int64_t groups) {
  std::vector<Devices> all(groups);
  for (int64_t index = 0; index < std::ssize(devices); ++index) {
    all[index * groups / std::ssize(devices)].push_back(devices[index]);
  }
  return all;
}

}  // namespace

std::vector<Placement> candidate_placements(const PlanInputs& inputs) {
  std::vector<Placement> placements;
  if (names_devices(inputs.settings)) {
    add_with_fewer_workers(named_placement(inputs), placements);
    return placements;
  }
  const Devices all = free_gpus(inputs);
  if (all.empty()) return {{{at::kCPU}, {at::kCPU}}};
  const int64_t drafters = most_drafters(inputs, all);
  placements.push_back({all, {all.end() - drafters, all.end()}});
  for (auto split = std::max(all.begin() + 1, all.end() - drafters); split < all.end(); ++split) {
    placements.push_back({{all.begin(), split}, {split, all.end()}});
  }
  return placements;
}

std::vector<Placement> placements_with_cuts(const PlanInputs& inputs) {
  if (names_devices(inputs.settings) || inputs.source.config() == nullptr) return {};
  const Devices all = free_gpus(inputs);
  const int64_t most = most_drafters(inputs, all);
  std::vector<Placement> placements;
  for (int64_t used = std::ssize(all); used >= 2 && std::ssize(all) - used <= most; --used) {
    // Drafter workers take the GPUs that no stage has, and then the first ones, which hold a vocabulary already.
    Devices preferred = all;
    std::ranges::rotate(preferred, preferred.begin() + used);
    const int64_t unused = std::ssize(all) - used;
    for (int64_t stages = 2; stages <= std::min({used, kMostStages, inputs.config.target.layers}); ++stages) {
      if (used % stages != 0) continue;
      for (int64_t drafters = std::max<int64_t>(unused, 1); drafters <= most; ++drafters) {
        if (drafters != unused && inputs.config.accumulate % drafters != 0) continue;
        add_with_fewer_workers({.drafters = {preferred.begin(), preferred.begin() + drafters},
                                .cut_targets = in_groups(std::span(all).first(used), used / stages)},
                               placements);
      }
    }
  }
  return placements;
}

std::vector<Devices> writer_placement(const TargetConfig& target, ops::Precision precision, const Machine& machine) {
  const Devices all = gpus(0, machine.gpus());
  if (all.size() < 2) return {all.empty() ? Devices{at::kCPU} : all};
  const auto share_of = [&](at::Device device) {
    const Card& card = machine.card(device);
    const ops::Precision held = held_precision(target, precision, card.keeps_fp8_blocks);
    const int64_t bytes = target_cost(target, held, target.layers, 1).layer_bytes + vocabulary_bytes(target, precision);
    return static_cast<double>(bytes) / static_cast<double>(card.free_bytes);
  };
  if (share_of(all[0]) <= kMostShareOfWeights) return in_groups(all, std::ssize(all));  // without asking the others
  const Devices free = without_busy_gpus(machine, all);
  const double share = share_of(std::ranges::min(free, {}, share_of));
  const auto stages = share <= kMostShareOfWeights ? 1 : static_cast<int64_t>(std::ceil(share / kWantedShareOfWeights));
  return in_groups(free, std::max<int64_t>(std::ssize(free) / stages, 1));
}

}  // namespace blockdraft
