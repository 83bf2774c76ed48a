// Streams tiles through a ring of stages in shared memory to two warpgroups that multiply them.
//
//   Pipeline::run(steps, fetch, compute)
//
// `fetch(step)` runs in the first kCopyThreads threads, and starts the copies into stage `step % Stages`.
// `compute(pipeline)` runs in kComputeThreads threads. For each step in order it calls `await` before it reads the
// stage, and `release` when it is done with it, which must be before it awaits step + 1 + Lag.
#pragma once

#include "kernels/warpgroup.cuh"

namespace blockdraft::kernels {

constexpr int kComputeThreads = 256;

__device__ inline void sync_compute_threads() { sync_barrier(15, kComputeThreads); }

/// For every card: all threads copy and compute, with one barrier a step.
template <int Stages, int Lag>
struct LockstepPipeline {
  static constexpr int kThreads = kComputeThreads;
  static constexpr int kCopyThreads = kThreads;

  template <class Fetch, class Compute>
  __device__ static void run(int steps, Fetch fetch, Compute compute) {
    const Steps<Fetch> pipeline{steps, fetch};
#pragma unroll
    for (int step = 0; step < kAhead; ++step) pipeline.start(step);
    compute(pipeline);
  }

 private:
  static constexpr int kAhead = Stages - 1 - Lag;

  template <class Fetch>
  struct Steps {
    int count;
    Fetch& fetch;

    __device__ void start(int step) const {
      if (step < count) fetch(step);
      commit_copies();
    }

    __device__ void await(int step) const {
      wait_for_copies<kAhead - 1>();
      __syncthreads();
      start(step + kAhead);
    }

    __device__ void release(int) const {}
  };
};

/// For Hopper: a third warpgroup copies, and gives its registers to the other two. These drift apart, so that
/// one's arithmetic overlaps the other's products.
template <int Stages, int Lag>
class SpecializedPipeline {
 public:
  static constexpr int kCopyThreads = 128;
  static constexpr int kThreads = kCopyThreads + kComputeThreads;

  template <class Fetch, class Compute>
  __device__ static void run(int steps, Fetch fetch, Compute compute) {
    const int group = warpgroup_index();
    if (group == 0) {
      give_up_registers<24>();
      copy(steps, fetch);
    } else {
      take_registers<240>();
      compute(SpecializedPipeline(steps, group - 1));
    }
  }

  __device__ void await(int step) const { sync_barrier(full(step, group_), kPair); }

  __device__ void release(int step) const {
    if (step + Stages < steps_) arrive_at_barrier(empty(step), kThreads);
  }

 private:
  static_assert(Stages >= Lag + 3 && Stages <= 4, "A step is announced one fetch late, and barriers are few");
  static constexpr int kPair = 256;  // two warpgroups

  __device__ SpecializedPipeline(int steps, int group) : steps_(steps), group_(group) {}

  __device__ static int empty(unsigned step) { return 1 + step % Stages * 3; }
  __device__ static int full(int step, int group) { return empty(step) + 1 + group; }

  template <class Fetch>
  __device__ static void copy(int steps, Fetch& fetch) {
#pragma unroll 1
    for (int step = 0; step <= steps; ++step) {
      if (step < steps) {
        if (step >= Stages) sync_barrier(empty(step), kThreads);
        fetch(step);
      }
      commit_copies();
      if (step == 0) continue;
      wait_for_copies<1>();
      publish_to_warpgroups();
      arrive_at_barrier(full(step - 1, 0), kPair);
      arrive_at_barrier(full(step - 1, 1), kPair);
    }
  }

  int steps_;
  int group_;
};

}  // namespace blockdraft::kernels
