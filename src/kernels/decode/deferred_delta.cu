// Gated DeltaNet for one token of each sequence, whose update is only saved. With G the log decay from the stored state
// to a step, the state after step n is e^G_n S + the sum over j of e^(G_n - G_j) k_j u_j^T. So a step needs of S only
// its products with the key and the query, and S streams through few registers at the speed of memory.
//
// A thread block takes one key head of one sequence, with its value heads.
#include "kernels/common/early_launch.cuh"
#include "kernels/common/ptx.cuh"
#include "kernels/decode/cached_delta.cuh"

namespace blockdraft::kernels {
namespace {

using namespace cached_delta;

constexpr int kWarpsPerHead = 2;  // share the rows of a state
constexpr int kRowsPerWarp = kSize / kWarpsPerHead;
constexpr int kRowsInFlight = 8;
constexpr int kLeastBlocks = 3;

enum Feature : uint8_t { kQuery, kKey, kFirstValue };

struct Shared {
  alignas(16) float features[kFirstValue + kMostDeferredGroup][kSize];
  alignas(16) float saved_keys[kStepsPerWrite][kSize];
  alignas(16) float saved_updates[kMostDeferredGroup][kStepsPerWrite][kSize];
  Four products[kMostDeferredGroup][kWarpsPerHead][kFirstValue][32];  // of each warp's rows with the query and the key
};

/// One head of q, k or v, by one warp. It moves the convolution's window on.
__device__ Four next_feature(const CachedDelta& a, int64_t row, int64_t sequence, int head) {
  constexpr int kKept = kDeferredTaps - 1;
  const int64_t channels = a.memory.channels();
  const int channel = head * kSize + threadIdx.x % 32 * 4;
  Bf16* recent = a.memory.recent + sequence * kKept * channels + channel;
  FourBf16 inputs[kDeferredTaps];
  Four sum{};
#pragma unroll
  for (int tap = 0; tap <= kKept; ++tap) {
    inputs[tap] = four(tap < kKept ? recent + tap * channels : a.qkv + row * a.qkv_stride + channel);
    add_tap(sum, four(a.conv + tap * channels + channel), inputs[tap]);
  }
#pragma unroll
  for (int tap = 0; tap < kKept; ++tap) four(recent + tap * channels) = inputs[tap + 1];
  return feature_of(sum, a.memory, head);
}

/// Grid: key heads, sequences.
__global__ void __launch_bounds__(32 * kWarpsPerHead * kMostDeferredGroup, kLeastBlocks)
    deferring_kernel(const DeferredDelta arguments) {
  __shared__ Shared shared;
  begin_in_turn();
  const CachedDelta& a = arguments.delta;
  const DeltaMemory& memory = a.memory;
  const int lane = threadIdx.x % 32;
  const int column = lane * 4;
  const int warp = threadIdx.x / 32;
  const int group = memory.value_heads / memory.key_heads;
  const int member = warp / kWarpsPerHead;
  const int part = warp % kWarpsPerHead;
  const int key_head = blockIdx.x;
  const int head = key_head * group + member;
  const int64_t row = blockIdx.y;
  const int64_t sequence = a.step.sequences[row];
  const int count = arguments.counts[row];
  if (count == kPaddingRow) return store_head(a, row, head, {});
  float* keys = arguments.keys + (sequence * memory.key_heads + key_head) * kStepsPerWrite * kSize + column;
  float* updates = arguments.updates + (sequence * memory.value_heads + head) * kStepsPerWrite * kSize + column;
  float* log_decays = arguments.log_decays + (sequence * memory.value_heads + head) * kStepsPerWrite;

  for (int step = part; step < count; step += kWarpsPerHead) {
    if (member == 0) copy_async(&shared.saved_keys[step][column], keys + step * kSize);
    copy_async(&shared.saved_updates[member][step][column], updates + step * kSize);
  }
  commit_copies();
  const float saved_log_decay = count > 0 ? log_decays[count - 1] : 0;
  const float saved_decay = expf(saved_log_decay);
  const float decay_since = lane < count ? expf(saved_log_decay - log_decays[lane]) : 0;  // the step `lane`
  const float log_decay = -a.decay_rate[head] * time_step(a, row, head);
  const float beta = beta_of(a, row, head);
  for (int feature = warp; feature < kFirstValue + group; feature += group * kWarpsPerHead) {
    const int own = feature < kFirstValue ? feature * memory.key_heads + key_head
                                          : 2 * memory.key_heads + key_head * group + feature - kFirstValue;
    four(&shared.features[feature][column]) = next_feature(a, row, sequence, own);
  }
  wait_for_copies();
  __syncthreads();

  float* stored = state_of(memory, sequence, head) + column;
  Four products[kFirstValue] = {};
#pragma unroll 1
  for (int first = part * kRowsPerWarp; first < (part + 1) * kRowsPerWarp; first += kRowsInFlight) {
    Four rows[kRowsInFlight];
#pragma unroll
    for (int i = 0; i < kRowsInFlight; ++i) rows[i] = four(stored + (first + i) * kSize);
#pragma unroll
    for (int i = 0; i < kRowsInFlight; ++i) {
      for (const Feature probe : {kQuery, kKey}) products[probe].add(shared.features[probe][first + i], rows[i]);
    }
    if (count < kStepsPerWrite) continue;
    for (Four& each : rows) each = each * saved_decay;
#pragma unroll 1
    for (int step = 0; step < kStepsPerWrite; ++step) {
      const Four update = four(&shared.saved_updates[member][step][column]) * __shfl_sync(kAllLanes, decay_since, step);
#pragma unroll
      for (int i = 0; i < kRowsInFlight; ++i) rows[i].add(shared.saved_keys[step][first + i], update);
    }
#pragma unroll
    for (int i = 0; i < kRowsInFlight; ++i) four(stored + (first + i) * kSize) = rows[i];
  }
#pragma unroll
  for (const Feature probe : {kQuery, kKey}) {
    Four sum = products[probe] * saved_decay;
    for (int step = part; step < count; step += kWarpsPerHead) {
      const float overlap =
          sum_over_lanes(four(&shared.features[probe][column]).dot(four(&shared.saved_keys[step][column])));
      sum.add(overlap * __shfl_sync(kAllLanes, decay_since, step), four(&shared.saved_updates[member][step][column]));
    }
    shared.products[member][part][probe][lane] = sum;
  }
  __syncthreads();
  if (part > 0) return;

  const float decay = expf(log_decay);
  const Four key = four(&shared.features[kKey][column]);
  Four update = four(&shared.features[kFirstValue + member][column]);
  for (const auto& each : shared.products[member]) update.add(-decay, each[kKey][lane]);
  update = update * beta;
  Four read = update * sum_over_lanes(key.dot(four(&shared.features[kQuery][column])));
  for (const auto& each : shared.products[member]) read.add(decay, each[kQuery][lane]);
  write_output(a, row, head, read);

  const int step = count % kStepsPerWrite;
  if (member == 0) four(keys + step * kSize) = key;
  four(updates + step * kSize) = update;
  if (lane == 0) log_decays[step] = (step > 0 ? saved_log_decay : 0) + log_decay;
}

}  // namespace

void run(const DeferredDelta& arguments, Stream stream) {
  const DeltaMemory& memory = arguments.delta.memory;
  const int threads = 32 * kWarpsPerHead * memory.value_heads / memory.key_heads;
  launch_early(deferring_kernel, dim3(memory.key_heads, arguments.delta.step.batch_size), threads, 0, stream,
               arguments);
}

}  // namespace blockdraft::kernels
