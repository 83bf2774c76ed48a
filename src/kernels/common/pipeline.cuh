// Streams tiles through a ring of stages in shared memory to two warpgroups that multiply them.
//
//   Pipeline::run(for_each_task, fetch, compute)
//
// `for_each_task(visit)` calls `visit(task)` for the thread block's tasks, each of which has `task.steps()` steps.
// `fetch(task, step, stage)` runs in the first kCopyThreads threads, and starts a step's copies.
// `compute(task, steps)` runs in kComputeThreads threads. For each step in order it calls `steps.await` before it reads
// `steps.stage`, and `steps.release` when it is done, which must be before it awaits step + 1 + Lag.
#pragma once

#include "kernels/hopper/warpgroup.cuh"

namespace blockdraft::kernels {

constexpr int kComputeThreads = 256;

__device__ inline void sync_compute_threads() { sync_barrier(15, kComputeThreads); }

/// For every GPU: all threads copy and compute, with one barrier a step.
template <int Stages, int Lag>
struct LockstepPipeline {
  static constexpr int kThreads = kComputeThreads;
  static constexpr int kCopyThreads = kThreads;

  template <class ForEachTask, class Fetch, class Compute>
  __device__ static void run(ForEachTask for_each_task, Fetch fetch, Compute compute) {
    for_each_task([&](const auto& task) {
      const auto start = [&](int step) {
        if (step < task.steps()) fetch(task, step, step % Stages);
        commit_copies();
      };
#pragma unroll
      for (int step = 0; step < kAhead; ++step) start(step);
      compute(task, Steps<decltype(start)>{start});
      __syncthreads();
    });
  }

 private:
  static constexpr int kAhead = Stages - 1 - Lag;

  template <class Start>
  struct Steps {
    Start& start;

    __device__ int stage(int step) const { return step % Stages; }

    __device__ void await(int step) const {
      wait_for_copies<kAhead - 1>();
      __syncthreads();
      start(step + kAhead);
    }

    __device__ void release(int) const {}
  };
};

/// For Hopper: a third warpgroup only copies, running ahead into the next task, and gives its registers to the two that
/// compute. Those two do not wait for each other, so one's softmax overlaps the other's MMAs.
template <int Stages, int Lag>
class SpecializedPipeline {
 public:
  static constexpr int kCopyThreads = 128;
  static constexpr int kThreads = kCopyThreads + kComputeThreads;

  template <class ForEachTask, class Fetch, class Compute>
  __device__ static void run(ForEachTask for_each_task, Fetch fetch, Compute compute) {
    const int group = warpgroup_index();
    if (group == 0) {
      give_up_registers<24>();
      copy(for_each_task, fetch);
    } else {
      take_registers<240>();
      Steps steps{.earlier = 0, .group = group - 1};
      for_each_task([&](const auto& task) {
        compute(task, steps);
        steps.earlier += task.steps();
      });
    }
  }

 private:
  static_assert(Stages >= Lag + 3 && Stages <= 4, "A step is announced one fetch late, and barriers are few");
  static constexpr int kPair = 256;  // two warpgroups

  /// The barriers of a stage.
  __device__ static int empty(int stage) { return 1 + stage * 3; }
  __device__ static int full(int stage, int group) { return empty(stage) + 1 + group; }

  struct Steps {
    unsigned earlier;  // those of earlier tasks
    int group;

    __device__ int stage(int step) const { return (earlier + step) % Stages; }
    __device__ void await(int step) const { sync_barrier(full(stage(step), group), kPair); }
    __device__ void release(int step) const { arrive_at_barrier(empty(stage(step)), kThreads); }
  };

  template <class ForEachTask, class Fetch>
  __device__ static void copy(ForEachTask& for_each_task, Fetch& fetch) {
    unsigned started = 0;
    const auto announce_previous = [&] {
      commit_copies();
      if (started == 0) return;
      wait_for_copies<1>();
      publish_to_warpgroups();
      arrive_at_barrier(full((started - 1) % Stages, 0), kPair);
      arrive_at_barrier(full((started - 1) % Stages, 1), kPair);
    };
    for_each_task([&](const auto& task) {
#pragma unroll 1
      for (int step = 0; step < task.steps(); ++step, ++started) {
        if (started >= Stages) sync_barrier(empty(started % Stages), kThreads);
        fetch(task, step, started % Stages);
        announce_previous();
      }
    });
    announce_previous();
    // No barrier is left half full.
    for (unsigned stage = 0; stage < Stages && stage < started; ++stage) sync_barrier(empty(stage), kThreads);
  }
};

}  // namespace blockdraft::kernels
