// Hopper's grouped GEMM. Experts have few pairs each, so reading the weights takes longer than multiplying them. The
// product is therefore transposed: weights are its rows and pairs its columns, of which an MMA takes any multiple of
// 16. An expert with up to 160 pairs has its weights read once, and little is spent on padding.
//
// A task is a batch of pairs and four panels of 64 weight rows. There is a thread block for each multiprocessor, which
// takes tasks in turn. One warpgroup fetches, running ahead into the next task. Two multiply two panels each, which if
// `gated` are gate rows and the matching up rows.
#include "kernels/common/activation.cuh"
#include "kernels/common/vector.cuh"
#include "kernels/hopper/ptx.cuh"
#include "kernels/moe/batches.cuh"
#include "kernels/moe/weight_scales.cuh"

namespace blockdraft::kernels {
namespace {

constexpr int kGroupThreads = 128;
constexpr int kThreads = 3 * kGroupThreads;
constexpr int kMultiplyingWarps = 8;
constexpr int kStages = 4;
constexpr int kMaxPairs = RaggedMma::kMaxColumns;
constexpr int kPanelRows = 64;
constexpr int kStepBytes = 128;  // of each row of both operands
static_assert(kStepBytes == kScaleBlock);

// A warpgroup fetches and writes a slice of pairs at a time, with 16 bytes for each thread.
constexpr int kSlice = 16;
constexpr int kSlices = kMaxPairs / kSlice;
__device__ int pair_in_slice() { return threadIdx.x % kGroupThreads / 8; }
[[maybe_unused]] __device__ int vector_column() { return threadIdx.x % 8 * kVectorSize; }

/// Two FP8 codes take the room of one bf16, so the tiles of bf16 serve both.
struct Stage {
  Tile<kPanelRows, 64> panels[2][2];  // by warpgroup
  Tile<kMaxPairs, 64> x;
};

/// It is complete when the stage of its first step is full.
struct Task {
  int expert;
  int first_output;
  int count;  // of pairs; 0 ends the thread block
  int32_t pairs[kMaxPairs];
  alignas(8) float scales[kMaxPairs];  // of their rows of x, if those are in FP8
};

struct Shared {
  Stage stages[kStages];
  Tile<kSlice, 2 * kPanelRows> results[2][2];  // each warpgroup alternates between two
  Task tasks[2];
  PhaseBarrier full[kStages];
  PhaseBarrier empty[kStages];
  PhaseBarrier task_done[2];
};

__device__ int outputs_of_group(const ExpertGemm& args) { return args.gated ? kPanelRows : 2 * kPanelRows; }

/// In FP8 the last step may be half zeros.
template <class Element>
__device__ int steps_of(const ExpertGemm& args) {
  return (args.inputs * sizeof(Element) + kStepBytes - 1) / kStepBytes;
}

/// Panels past the last output repeat the last one, and are not written.
[[maybe_unused]] __device__ PanelRows rows_of(const ExpertGemm& args, int expert, int first_output, int group) {
  const auto row = [&](int panel) {
    return expert * args.outputs * (args.gated ? 2 : 1) +
           min(first_output + group * outputs_of_group(args) + panel * kPanelRows, args.outputs - kPanelRows);
  };
  return {row(0), args.gated ? row(0) + args.outputs : row(1)};
}

/// A task as a fetching thread holds it.
struct Assignment {
  Batch batch;
  int first_output;
  unsigned pairs[kSlices];  // this thread's of each slice
};

[[maybe_unused]] __device__ Assignment assignment_of(const ExpertGemm& args, Batches<kMaxPairs, kSlice>& batches,
                                                     int turn) {
  const int outputs = 2 * outputs_of_group(args);
  const int tasks_of_batch = (args.outputs + outputs - 1) / outputs;
  const int number = turn * gridDim.x + blockIdx.x;
  Assignment own{batches.find(args.pairs, number / tasks_of_batch), number % tasks_of_batch * outputs, {}};
#pragma unroll
  for (int slice = 0; slice < kSlices; ++slice) {
    if (const int index = slice * kSlice + pair_in_slice(); index < own.batch.count) {
      own.pairs[slice] = own.batch.pairs[index];
    }
  }
  return own;
}

template <class Element>
__device__ void fetch_tasks(const HopperExpertGemm& hopper, const BoxMap& weights, Shared& shared) {
  constexpr bool kInFp8 = std::is_same_v<Element, Fp8>;
  const ExpertGemm& args = hopper.gemm;
  const auto* x = kInFp8 ? reinterpret_cast<const char*>(hopper.x_codes) : reinterpret_cast<const char*>(args.x);
  const unsigned row_bytes = args.inputs * sizeof(Element);
  Batches<kMaxPairs, kSlice> batches;
  Assignment next = assignment_of(args, batches, 0);
  unsigned started = 0;
  // Evicting the weights first keeps x, which several experts read, in the cache. It slows the second product.
  const uint64_t policy = cache_policy(/*evict_first=*/args.gated);
  for (unsigned turn = 0;; ++turn) {
    const Batch batch = next.batch;
    const int first_output = next.first_output;
    Task& task = shared.tasks[turn % 2];
    shared.task_done[turn % 2].await(turn / 2 - 1);
    if (threadIdx.x == 0) {
      task.expert = batch.expert;
      task.first_output = first_output;
      task.count = batch.count;
    }
    if (batch.count == 0) break;
    unsigned sources[kSlices];
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) {
      const int index = slice * kSlice + pair_in_slice();
      sources[slice] = args.gated ? next.pairs[slice] / args.pairs.chosen : next.pairs[slice];
      if (vector_column() > 0 || index >= batch.count) continue;
      copy_word_async(&task.pairs[index], batch.pairs + index);
      if (kInFp8) copy_word_async(&task.scales[index], hopper.x_scales + sources[slice]);
    }
    next = assignment_of(args, batches, turn + 1);  // its loads complete during this task's steps

    const char* column = x + vector_column() * sizeof(Bf16);
#pragma unroll 1
    for (int step = 0; step < steps_of<Element>(args); ++step, ++started, column += kStepBytes) {
      Stage& stage = shared.stages[started % kStages];
      PhaseBarrier& full = shared.full[started % kStages];
      shared.empty[started % kStages].await(started / kStages - 1);
      if (threadIdx.x == 0) {
        full.arrive_expecting(sizeof(stage.panels));
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const int row = rows_of(args, batch.expert, first_output, i / 2).first[i % 2];
          copy_box_async(&stage.panels[i / 2][i % 2], weights, row, step * kStepBytes, full, policy);
        }
      }
      Bf16* destination = stage.x.at(pair_in_slice(), vector_column());
      const bool inside = !kInFp8 || column < x + row_bytes;
#pragma unroll
      for (int slice = 0; slice < kSlices; ++slice) {
        if (slice * kSlice + pair_in_slice() >= batch.count) break;  // stale rows give sums that are never written
        copy_async(destination + slice * kSlice * 64, column + uint64_t{sources[slice]} * row_bytes, inside);
      }
      full.arrive_after_copies();
    }
  }
  // The task that ends the thread block comes with an empty step.
  shared.empty[started % kStages].await(started / kStages - 1);
  if (threadIdx.x == 0) shared.full[started % kStages].arrive();
  commit_copies();
  wait_for_copies();
  shared.full[started % kStages].arrive();
}

/// Calls `work` with the least multiple of kSlice that holds `count`, as a constant.
template <int N = kMaxPairs, class Work>
__device__ __forceinline__ void with_columns(int count, Work work) {
  if constexpr (N > kSlice) {
    if (count <= N - kSlice) return with_columns<N - kSlice>(count, work);
  }
  work(std::integral_constant<int, N>{});
}

/// Applies the scales, the biases and the activation, and transposes the sums through shared memory.
template <class Scales>
__device__ void write_results(const ExpertGemm& args, const Task& task, const Scales& scales,
                              const float (&biases)[2][2], const PanelSums& sums, Shared& shared, int group) {
  constexpr bool kInFp8 = std::is_same_v<typename Scales::Element, Fp8>;
  const int first_output = task.first_output + group * outputs_of_group(args);
  const int count = task.count;
  if (first_output >= args.outputs) return;
  const int panels = args.gated || first_output + kPanelRows == args.outputs ? 1 : 2;
  sync_barrier(1 + group, kGroupThreads);  // the last task's results have been read
#pragma unroll
  for (int slice = 0; slice < kSlices; ++slice) {
    if (slice * kSlice >= count) break;
    Accumulator<kSlice> squares[2];
#pragma unroll
    for (int e = 0; e < 8; ++e) {
      const int i = 2 * slice + e / 4;
      const float of_pair = kInFp8 ? task.scales[RaggedMma::Sums::column(i, e % 4)] : 1;
#pragma unroll
      for (int panel = 0; panel < 2; ++panel) {
        squares[panel].values[e / 4][e % 4] =
            sums[panel].values[i][e % 4] * scales.of_row(panel, e / 2 % 2) * of_pair + biases[panel][e / 2 % 2];
      }
    }
    const auto activate = [&](Glu kind) {
#pragma unroll
      for (int e = 0; e < 8; ++e) {
        float& gate = squares[0].values[e / 4][e % 4];
        gate = fast_glu(kind, gate, squares[1].values[e / 4][e % 4]);
      }
    };
    // The commonest kind is compiled apart, which takes the choice out of its loop.
    if (args.gated) args.activation == Glu::kSwiGlu ? activate(Glu::kSwiGlu) : activate(args.activation);

    auto& tile = shared.results[group][slice % 2];
#pragma unroll
    for (int panel = 0; panel < 2; ++panel) {
      if (panel >= panels) continue;
      const int column = panel * kPanelRows + threadIdx.x / 32 % 4 * 16 + (lane_index() & 8);
      store_matrices_transposed(tile.at(lane_index() % 8 + lane_index() / 16 * 8, column),
                                Operand<kSlice>(squares[panel]).squares[0]);
    }
    sync_barrier(1 + group, kGroupThreads);
    const int index = slice * kSlice + pair_in_slice();
    if (index >= count) continue;
    Bf16* out = args.out + static_cast<int64_t>(task.pairs[index]) * args.outputs + first_output;
#pragma unroll
    for (int panel = 0; panel < 2; ++panel) {
      const int column = panel * kPanelRows + vector_column();
      if (panel < panels) store(out + column, load_packed(tile.at(pair_in_slice(), column)));
    }
  }
}

template <class Scales>
__device__ void multiply_tasks(const ExpertGemm& args, Shared& shared, int group) {
  using Element = typename Scales::Element;
  unsigned done = 0;
  for (unsigned turn = 0;; ++turn) {
    shared.full[done % kStages].await(done / kStages);
    const Task& task = shared.tasks[turn % 2];
    const int count = __shfl_sync(~0U, task.count, 0);  // so that the compiler knows it to be uniform
    if (count == 0) return;
    const PanelRows rows = rows_of(args, task.expert, task.first_output, group);
    Scales scales(args.matrices, rows);
    float biases[2][2] = {};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (args.bias) biases[i / 2][i % 2] = __bfloat162float(args.bias[rows.of_thread(i / 2, i % 2)]);
    }

    PanelSums sums;
    with_columns(count, [&](auto columns) {
      constexpr int kColumns = decltype(columns)::value;
#pragma unroll 1
      for (int steps_left = steps_of<Element>(args); steps_left > 0; --steps_left, ++done) {
        const Stage& stage = shared.stages[done % kStages];
        scales.template before_step<kColumns>(sums, steps_left == 1);
        shared.full[done % kStages].await(done / kStages);
        publish_to_warpgroups();  // the rows of x, which the barrier has shown to this thread
        RaggedMma::add_transposed<kColumns, Element>(sums[0], stage.panels[group][0], stage.x);
        RaggedMma::add_transposed<kColumns, Element>(sums[1], stage.panels[group][1], stage.x);
        // Waiting at once frees the stage sooner, and the other warpgroup keeps the tensor cores busy.
        RaggedMma::wait<0>(sums[0], sums[1]);
        __syncwarp();
        if (lane_index() == 0) shared.empty[done % kStages].arrive();
      }
    });
    write_results(args, task, scales, biases, sums, shared, group);
    shared.task_done[turn % 2].arrive();  // every thread has read the task, so every thread arrives
  }
}

template <class Mma, class Scales>
__global__ void __launch_bounds__(kThreads, 1)
    hopper_expert_gemm(const __grid_constant__ HopperExpertGemm args, const __grid_constant__ BoxMap weights) {
  if constexpr (Mma::kAvailable) {
    Shared& shared = shared_memory<Shared>();
    if (threadIdx.x == 0) {
      for (PhaseBarrier& barrier : shared.full) barrier.set_up(kGroupThreads + 1);
      for (PhaseBarrier& barrier : shared.empty) barrier.set_up(kMultiplyingWarps);
      for (PhaseBarrier& barrier : shared.task_done) barrier.set_up(2 * kGroupThreads);
      publish_barriers();
    }
    __syncthreads();
    const int group = warpgroup_index();
    if (group == 0) {
      give_up_registers<72>();
      fetch_tasks<typename Scales::Element>(args, weights, shared);
    } else {
      take_registers<216>();
      multiply_tasks<Scales>(args.gemm, shared, group - 1);
    }
  }
}

template <class Scales>
void launch_with(const HopperExpertGemm& arguments, const typename Scales::Element* weights, Stream stream) {
  const ExpertGemm& gemm = arguments.gemm;
  const int64_t rows = int64_t{gemm.pairs.experts} * gemm.outputs * (gemm.gated ? 2 : 1);
  launch(hopper_expert_gemm<RaggedMma, Scales>, arguments.multiprocessors, kThreads, sizeof(Shared), stream, arguments,
         map_boxes(weights, rows, gemm.inputs * sizeof(*weights), kPanelRows));
}

}  // namespace

void run(const HopperExpertGemm& arguments, Stream stream) {
  static_assert(sizeof(Shared) <= 227 * 1024);
  const ExpertMatrices& matrices = arguments.gemm.matrices;
  if (matrices.values) return launch_with<NoScales>(arguments, matrices.values, stream);
  if (matrices.in_blocks) return launch_with<BlockScales>(arguments, matrices.codes, stream);
  launch_with<RowScales>(arguments, matrices.codes, stream);
}

}  // namespace blockdraft::kernels
