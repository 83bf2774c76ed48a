// How close the pipeline comes to the rate of its slowest part, with sleeps standing in for the models.
#include <iostream>
#include <thread>

#include <ATen/Parallel.h>

#include "../tests/support/small_pipeline.h"
#include "base/units.h"

namespace blockdraft {
namespace {

constexpr int64_t kSteps = 12;
constexpr int64_t kFirstTimedStep = 2;  // by then the feature queue is full

struct Scenario {
  int64_t targets;
  int64_t drafters;
  int64_t accumulate;
  double drafter_seconds;
  double target_seconds = 0.30;
};

void sleep_about(double seconds, int part, int64_t micro_batch) {
  const double jitter = 0.98 + 0.04 * Random(part, Purpose::kBenchmark, {micro_batch}).uniform();
  std::this_thread::sleep_for(std::chrono::duration<double>(seconds * jitter));
}

double step_seconds(const testing::SmallPipeline& pipeline, const decltype(PipelineProbes::on_micro_batch)& stand_in) {
  double seconds = 0;
  pipeline.run(stand_in, {.on_step = [&](const StepReport& step) {
                 seconds += step.step >= kFirstTimedStep ? step.seconds : 0;
               }});
  return seconds / (kSteps - kFirstTimedStep + 1);
}

double share_of_slower_side(const Scenario& scenario) {
  const auto stand_in = [&](Role role, int64_t /*worker*/, int64_t index) {
    sleep_about(role == Role::kTarget ? scenario.target_seconds : scenario.drafter_seconds, static_cast<int>(role),
                index);
  };
  const testing::SmallPipeline pipeline(scenario.targets, scenario.drafters,
                                        {{"steps", kSteps}, {"accumulate", scenario.accumulate}});
  const double slower = std::max(scenario.target_seconds / static_cast<double>(scenario.targets),
                                 scenario.drafter_seconds / static_cast<double>(scenario.drafters));
  return slower * static_cast<double>(scenario.accumulate) / step_seconds(pipeline, stand_in);
}

/// A target in four stages, which sleep while they hold their turn, and one drafter that keeps up with them.
double share_of_slowest_stage(const std::array<double, 4>& stage_seconds) {
  constexpr int64_t kAccumulate = 8;
  std::array<DeviceLock, 4> turns;
  const PeerLinks links;
  const auto stand_in = [&](Role role, int64_t /*worker*/, int64_t index) {
    if (role == Role::kDrafter) return sleep_about(0.06, -1, index);
    DeviceChain chain(at::kCPU, links, Graph::switch_now);
    for (int stage = 0; stage < std::ssize(turns); ++stage) {
      chain.move_to(at::kCPU, &turns.at(stage), [](const DeviceChain::Bring& /*bring*/) {});
      sleep_about(stage_seconds.at(stage), stage, index);
    }
  };
  const testing::SmallPipeline pipeline(1, 1, {{"steps", kSteps}, {"accumulate", kAccumulate}}, std::ssize(turns));
  return std::ranges::max(stage_seconds) * kAccumulate / step_seconds(pipeline, stand_in);
}

}  // namespace
}  // namespace blockdraft

int main() try {
  using namespace blockdraft;
  at::set_num_threads(1);
  // Qwen3.6-27B and its drafter on an H200, with 512 anchors and with 256.
  for (const double drafter : {0.23, 0.12}) {
    for (const Scenario& scenario :
         {Scenario{2, 2, 8, drafter}, Scenario{5, 3, 9, drafter}, Scenario{6, 2, 12, drafter}}) {
      std::cout << scenario.targets << " + " << scenario.drafters << ", drafter " << drafter
                << " s: " << decimal(100 * share_of_slower_side(scenario), 1) << "% of the slower side's rate\n";
    }
  }
  for (const std::array<double, 4>& stages : {std::array{0.075, 0.075, 0.075, 0.075}, {0.06, 0.09, 0.07, 0.08}}) {
    std::cout << "Stages of " << join(stages) << " s: " << decimal(100 * share_of_slowest_stage(stages), 1)
              << "% of the slowest one's rate\n";
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
