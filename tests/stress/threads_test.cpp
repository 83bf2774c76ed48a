#include <fstream>
#include <numeric>

#include <gtest/gtest.h>

#include "base/channel.h"
#include "base/error.h"
#include "base/worker_threads.h"
#include "kernels/tuner.h"
#include "support/folder.h"

namespace blockdraft {
namespace {

constexpr int kThreads = 16;

void on_all_threads(const std::function<void(int thread)>& work) {
  std::vector<std::jthread> threads;
  threads.reserve(kThreads);
  for (int thread = 0; thread < kThreads; ++thread) threads.emplace_back(work, thread);
}

TEST(ChannelStress, EveryItemArrivesOnceAndInItsSendersOrder) {
  constexpr int kItems = 1000;
  constexpr int kSenders = kThreads / 2;
  Channel<std::unique_ptr<int>> channel(3, {});
  std::vector<int> arrivals(size_t{kSenders} * kItems);
  on_all_threads([&](int thread) {
    std::vector<int> last(kSenders, -1);
    for (int item = 0; item < kItems; ++item) {
      if (thread < kSenders) {
        channel.push(std::make_unique<int>(thread * kItems + item));
        continue;
      }
      const int value = *channel.pop();
      EXPECT_LT(std::exchange(last[value / kItems], value), value);
      ++arrivals[value];
    }
  });
  EXPECT_EQ(arrivals, std::vector(arrivals.size(), 1));
}

TEST(BarrierStress, NobodyPassesBeforeAllHaveArrived) {
  Barrier barrier(kThreads, {});
  std::vector<int> rounds(kThreads);
  on_all_threads([&](int thread) {
    for (int round = 1; round <= 200; ++round) {
      rounds[thread] = round;
      barrier.arrive_and_wait();
      EXPECT_EQ(std::reduce(rounds.begin(), rounds.end()), round * kThreads);
      barrier.arrive_and_wait();
    }
  });
}

TEST(WorkerThreadsStress, TheFirstErrorFreesEveryKindOfWait) {
  for (int failing = 0; failing < 3 * kThreads; ++failing) {
    const std::stop_source stop;
    Channel<int> full(1, stop.get_token());
    Channel<int> empty(1, stop.get_token());
    Barrier barrier(kThreads + 1, stop.get_token());
    full.push(0);
    std::vector<std::function<void()>> workers;
    workers.reserve(kThreads);
    for (int thread = 0; thread < kThreads; ++thread) {
      workers.emplace_back([&, thread] {
        require(thread != failing % kThreads, "the cause");
        if (thread % 3 == 0) full.push(1);
        if (thread % 3 == 1) empty.pop();
        barrier.arrive_and_wait();
      });
    }
    EXPECT_THROW(WorkerThreads(stop).run(workers, [&] { empty.pop_within(std::chrono::hours(1)); }), UserError);
  }
}

TEST(TunerStress, EachKeyIsTimedOnceAndKept) {
  constexpr int kKeys = 40;
  constexpr int kCandidates = 4;
  const testing::TemporaryFolder folder;
  kernels::Tuner tuner(folder / "cache.json");
  std::vector<int> timings(kKeys);
  on_all_threads([&](int thread) {
    for (int turn = 0; turn < kKeys; ++turn) {
      const int key = (turn + 3 * thread) % kKeys;
      const auto measure = [&](int candidate) {
        ++timings[key];
        return candidate == key % kCandidates ? 1.0 : 2.0;
      };
      EXPECT_EQ(tuner.choose(concat(key), kCandidates, measure), key % kCandidates);
    }
  });
  EXPECT_EQ(timings, std::vector(kKeys, kCandidates));
  EXPECT_EQ(kernels::Tuner(folder / "cache.json").choices(), tuner.choices());
}

TEST(TunerStress, OtherKeysProceedWhileOneIsTimed) {
  kernels::Tuner tuner;
  Barrier all_timing(kThreads, {});
  on_all_threads([&](int thread) {
    const auto measure = [&](int candidate) {
      all_timing.arrive_and_wait();
      return 1.0 / (1 + candidate);
    };
    EXPECT_EQ(tuner.choose(concat(thread), 2, measure), 1);
  });
}

TEST(TunerStress, ADamagedCacheIsRebuiltAndAdoptedChoicesWin) {
  const testing::TemporaryFolder folder;
  std::ofstream(folder / "cache.json") << "{\"torn";
  const auto measure = [](int candidate) { return 1.0 / (1 + candidate); };
  EXPECT_EQ(kernels::Tuner(folder / "cache.json").choose("key", 3, measure), 2);
  kernels::Tuner resumed(folder / "cache.json");
  EXPECT_EQ(resumed.choices().at("key"), 2);
  resumed.adopt({{"key", 1}});
  resumed.freeze();
  EXPECT_EQ(resumed.choose("key", 3, measure), 1);
  EXPECT_EQ(resumed.choose("new", 3, measure), 0);
}

}  // namespace
}  // namespace blockdraft
