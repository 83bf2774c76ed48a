// The frozen weights on each device of a plan. Workers that share a device share them.
#pragma once

#include "train/pipeline/pipeline.h"

namespace blockdraft {

class Models {
 public:
  Models(const Recipe& recipe, const Plan& plan);

  /// Loads onto all devices at once, up to the last tap. With `whole_first` the first target worker's gets every layer.
  void load(bool whole_first, const Progress& progress);
  /// Without `targets` only the vocabulary is drawn, and the target workers send noise.
  void draw_at_random(bool targets);

  const Target& first_target() const { return *residence(plan_.target_devices[0]).target; }
  /// Frees the layers that training does not need.
  void truncate();

  std::vector<TargetSeat> target_seats() const;
  std::vector<DrafterSeat> drafter_seats() const;

  /// The tuners' choices, by kind of card.
  Json choices() const;
  void adopt(const Json& choices) const;
  void freeze() const;

  /// The path that each op took.
  Json paths() const;
  /// The most that the allocator holds, and has held, on any device.
  MemoryUse memory() const;

 private:
  struct Residence {
    DevicePlan plan;
    ops::SharedBackend backend;
    std::shared_ptr<Target> target;
    Vocabulary vocabulary;
  };

  const Residence& residence(at::Device device) const;
  std::string kind_of(const Residence& residence) const;

  const Recipe& recipe_;
  const Plan& plan_;
  std::vector<Residence> residences_;  // the first target worker's comes first
};

}  // namespace blockdraft
