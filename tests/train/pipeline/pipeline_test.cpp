#include <future>
#include <thread>

#include "support/backends.h"
#include "support/small_pipeline.h"

namespace blockdraft {
namespace {

using testing::refusal;
using testing::SmallPipeline;

TEST(Pipeline, EachMicroBatchGoesToItsOwnDrafterInOrderWhateverTheDelays) {
  std::vector<std::vector<int64_t>> learned(3);
  SmallPipeline(5, 3, {{"steps", 12}, {"accumulate", 4}}).run([&](Role role, int64_t worker, int64_t index) {
    if (role == Role::kDrafter) learned[worker].push_back(index);
    std::this_thread::sleep_for(std::chrono::microseconds(Random(worker, Purpose::kBenchmark, {index}).below(3000)));
  });
  for (int64_t worker = 0; worker < 3; ++worker) {
    ASSERT_EQ(learned[worker].size(), 16);
    for (int64_t turn = 0; turn < 16; ++turn) EXPECT_EQ(learned[worker][turn], 3 * turn + worker);
  }
}

TEST(Pipeline, ATargetThatIsHeldUpLeavesItsWorkToTheOthers) {
  std::promise<void> last_claimed;
  std::vector<int64_t> makers(5);
  SmallPipeline(2, 1, {{"steps", 5}}).run([&](Role role, int64_t worker, int64_t index) {
    if (role != Role::kTarget) return;
    makers[index] = worker;
    if (index == 0) last_claimed.get_future().wait();
    if (index == 4) last_claimed.set_value();
  });
  EXPECT_EQ(std::ranges::count(makers, makers[0]), 1);
}

TEST(Pipeline, AnErrorInAnyWorkerEndsAllWithItsCause) {
  for (const Role failing : {Role::kTarget, Role::kDrafter}) {
    for (const int64_t at : {0, 7, 29}) {
      const auto probe = [&](Role role, int64_t /*worker*/, int64_t index) {
        require(role != failing || index != at, "broken at ", index);
      };
      EXPECT_EQ(refusal([&] { SmallPipeline(5, 3, {{"steps", 10}, {"accumulate", 3}}).run(probe); }),
                concat("broken at ", at));
    }
  }
}

TEST(Pipeline, AnErrorInACallbackEndsAll) {
  const SmallPipeline pipeline(2, 2, {{"steps", 1000000}});
  const auto probe = [](Role, int64_t, int64_t) {};
  EXPECT_EQ(refusal([&] { pipeline.run(probe, {.on_ready = [] { refuse("early"); }}); }), "early");
  EXPECT_EQ(refusal([&] { pipeline.run(probe, {.on_step = [](const StepReport&) { refuse("late"); }}); }), "late");
}

TEST(Pipeline, AStopEndsEveryDrafterAtOneStep) {
  int64_t reported = 0;
  const PipelineResult result =
      SmallPipeline(2, 3, {{"steps", 1000000}, {"accumulate", 3}})
          .run([](Role, int64_t, int64_t) {}, {.on_step = [&](const StepReport& report) { reported = report.step; },
                                               .should_stop = [&] { return reported >= 4; }});
  EXPECT_EQ(result.last_step, reported);
  for (const WorkerReport& worker : std::span(result.workers).last(3)) EXPECT_EQ(worker.micro_batches, reported);
}

TEST(Pipeline, AWorkerThatHangsIsNamedAndTheProcessLivesOn) {
  std::promise<void> reported;
  const auto hang = [&](Role role, int64_t /*worker*/, int64_t index) {
    if (role == Role::kDrafter && index == 2) reported.get_future().wait();
  };
  std::string message;
  const auto on_stuck = [&](const std::string& text) {
    message = text;
    reported.set_value();
  };
  const std::string error =
      refusal([&] { SmallPipeline(1, 1, {{"steps", 100}, {"stall_timeout", 5}}).run(hang, {.on_stuck = on_stuck}); });
  EXPECT_TRUE(error.starts_with("The run stalled")) << error;
  EXPECT_TRUE(error.ends_with("the drafter worker on cpu is running the drafter.")) << error;
  EXPECT_TRUE(message.starts_with(error + "\nA worker did not stop")) << message;
}

}  // namespace
}  // namespace blockdraft
