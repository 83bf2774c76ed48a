#include "train/run/devices.h"

#include <future>

#include <ATen/ops/randn.h>

#include "base/transfer.h"

namespace blockdraft {

Models::Models(const Recipe& recipe, const Plan& plan) : recipe_(recipe), plan_(plan) {
  const ops::BackendOptions options{plan.precision, ops::parse_kernels(recipe.settings.kernels),
                                    recipe.settings.cache_dir};
  std::map<std::string, std::shared_ptr<kernels::Tuner>> tuners;
  for (const DevicePlan& device : plan.devices) {
    auto& tuner = tuners[device.card.name];
    residences_.push_back({device, std::make_shared<ops::Backend>(device.device, options, tuner)});
    tuner = residences_.back().backend->tuner();
  }
}

void Models::load(bool whole_first, const Progress& progress) {
  const auto load_onto = [this](Residence& home, int64_t layers, const Progress& told) {
    const c10::DeviceGuard guard(home.plan.device);
    if (home.plan.targets == 0) {
      home.vocabulary = load_vocabulary(recipe_.settings.target, recipe_.target, *home.backend);
      return;
    }
    home.target = std::make_shared<Target>(Target::load(recipe_.settings.target, home.backend, layers, told));
    home.vocabulary = home.target->vocabulary();
  };
  const int64_t tapped = recipe_.target_depth();
  std::vector<std::future<void>> others;
  for (Residence& home : std::span(residences_).subspan(1)) {
    others.push_back(std::async(std::launch::async, load_onto, std::ref(home), tapped, no_progress));
  }
  load_onto(residences_[0], whole_first ? recipe_.target.layers : tapped, progress);
  for (auto& other : others) other.get();
}

void Models::draw_at_random(bool targets) {
  const int64_t seed = recipe_.settings.seed;
  for (Residence& home : residences_) {
    const c10::DeviceGuard guard(home.plan.device);
    if (targets && home.plan.targets > 0) {
      home.target =
          std::make_shared<Target>(Target::random(recipe_.target, home.backend, seed, recipe_.target_depth()));
    }
    home.vocabulary = home.target ? home.target->vocabulary() : random_vocabulary(recipe_.target, *home.backend, seed);
  }
}

void Models::truncate() {
  for (const Residence& home : residences_) {
    if (home.target) home.target->truncate(recipe_.target_depth());
    synchronize_device(home.plan.device);
    release_cached_memory(home.plan.device);
    reset_peak_memory(home.plan.device);
  }
}

std::vector<TargetSeat> Models::target_seats() const {
  std::vector<TargetSeat> seats;
  for (const at::Device device : plan_.target_devices) {
    const Residence& home = residence(device);
    TargetSeat& seat = seats.emplace_back(home.backend);
    if (home.target) {
      seat.read_out = [target = home.target, &recipe = recipe_](const BatchTables& batch, const Tensor& features) {
        const int64_t width = recipe.drafter.feature_width();
        const OutputRequest readout{recipe.drafter.taps, recipe.loss.needs_teacher(), features.slice(1, 0, width)};
        const TargetOutput output = target->forward(batch.tokens, batch.packing, readout);
        if (readout.final_hidden) features.slice(1, width).copy_(output.final_hidden);
      };
    } else {
      const Tensor noise =
          at::randn({recipe_.settings.batch_tokens, recipe_.readout_width()}, home.backend->tensor_options());
      seat.read_out = [noise](const BatchTables& batch, const Tensor& features) {
        features.copy_(noise.narrow(0, 0, batch.shape.tokens));
      };
    }
  }
  return seats;
}

std::vector<DrafterSeat> Models::drafter_seats() const {
  std::vector<DrafterSeat> seats;
  seats.reserve(plan_.drafter_devices.size());
  for (const at::Device device : plan_.drafter_devices) {
    seats.push_back({residence(device).backend, residence(device).vocabulary});
  }
  return seats;
}

Json Models::choices() const {
  Json choices = Json::object();
  for (const Residence& home : residences_) choices[kind_of(home)] = home.backend->tuner()->choices();
  return choices;
}

void Models::adopt(const Json& choices) const {
  const Config by_device(choices, "The run's choices of kernels");
  for (const Residence& home : residences_) {
    home.backend->tuner()->adopt(by_device.get(kind_of(home), kernels::Tuner::Choices()));
  }
}

void Models::freeze() const {
  for (const Residence& home : residences_) home.backend->tuner()->freeze();
}

Json Models::paths() const {
  Json paths = Json::object();
  for (const Residence& home : residences_) paths.update(home.backend->paths());
  return paths;
}

MemoryUse Models::memory() const {
  MemoryUse most;
  for (const Residence& home : residences_) {
    const MemoryUse use = memory_use(home.plan.device);
    most = {std::max(most.reserved, use.reserved), std::max(most.peak_reserved, use.peak_reserved)};
  }
  return most;
}

const Models::Residence& Models::residence(at::Device device) const {
  return *std::ranges::find(residences_, device, [](const Residence& home) { return home.plan.device; });
}

std::string Models::kind_of(const Residence& residence) const {
  return concat(residence.plan.card.name, ", ", recipe_.settings.kernels);
}

}  // namespace blockdraft
