// How close the pipeline comes to the rate of its slower side, with sleeps standing in for the two models.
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

double share_of_slower_side(const Scenario& scenario) {
  const auto stand_in = [&](Role role, int64_t /*worker*/, int64_t index) {
    const double mean = role == Role::kTarget ? scenario.target_seconds : scenario.drafter_seconds;
    const double jitter = 0.98 + 0.04 * Random(static_cast<int>(role), Purpose::kBenchmark, {index}).uniform();
    std::this_thread::sleep_for(std::chrono::duration<double>(mean * jitter));
  };
  double seconds = 0;
  testing::SmallPipeline(scenario.targets, scenario.drafters, {{"steps", kSteps}, {"accumulate", scenario.accumulate}})
      .run(stand_in,
           {.on_step = [&](const StepReport& step) { seconds += step.step >= kFirstTimedStep ? step.seconds : 0; }});
  const double slower = std::max(scenario.target_seconds / static_cast<double>(scenario.targets),
                                 scenario.drafter_seconds / static_cast<double>(scenario.drafters));
  return slower * static_cast<double>(scenario.accumulate * (kSteps - kFirstTimedStep + 1)) / seconds;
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
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
