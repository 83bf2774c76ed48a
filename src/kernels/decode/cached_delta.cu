// Gated DeltaNet for one decoding step. A warp takes one head of one node, with four channels in each lane; when it
// follows a node's path, lane d takes the ancestor at depth d. A tree is treated as one chunk of the delta rule, in
// which a node sees only its ancestors. ops/decode/cached_delta.cpp has the equations.
#include "kernels/decode/cached_delta.cuh"

namespace blockdraft::kernels {
namespace {

using namespace cached_delta;

constexpr int kWarps = 4;
constexpr int kStateWarps = 8;  // share the rows of a state
constexpr int kStateRows = kSize / kStateWarps;
constexpr int kNodesPerReading = 8;

/// Where a value head finds its query, key and value among a row's features.
struct Heads {
  int key_head;
  int query;
  int key;
  int value;

  __device__ Heads(const DeltaMemory& memory, int head)
      : key_head(head / (memory.value_heads / memory.key_heads)),
        query(key_head * kSize),
        key((memory.key_heads + key_head) * kSize),
        value((2 * memory.key_heads + head) * kSize) {}
};

/// Grid: rows, heads of q, k and v by kWarps. The convolution along each node's path, unit lengths, and the gates.
__global__ void __launch_bounds__(32 * kWarps) features_kernel(const CachedDelta a) {
  const DeltaMemory& memory = a.memory;
  const int lane = threadIdx.x % 32;
  const int head = blockIdx.y * kWarps + threadIdx.x / 32;
  const int channel = head * kSize + lane * 4;
  const int64_t channels = memory.channels();
  if (channel >= channels) return;
  const int64_t row = blockIdx.x;
  const int64_t root = row - row % a.step.width;
  const int32_t* path = a.step.paths + row * kPathLength;
  const int kept = memory.taps - 1;
  Bf16* recent = memory.recent + a.step.sequences[row / a.step.width] * kept * channels + channel;

  Four sum{};
  for (int tap = 0; tap <= kept; ++tap) {
    const int depth = a.step.depths[row] - kept + tap;
    const FourBf16 input =
        four(depth < 0 ? recent + (kept + depth) * channels : a.qkv + (root + path[depth]) * a.qkv_stride + channel);
    add_tap(sum, four(a.conv + tap * channels + channel), input);
    if (a.step.width == 1 && tap > 0) four(recent + (tap - 1) * channels) = input;
    if (a.step.width > 1 && tap == kept) four(memory.inputs + row * channels + channel) = input;
  }
  four(memory.features + row * channels + channel) = feature_of(sum, memory, head);

  const int value_head = head - 2 * memory.key_heads;
  if (value_head < 0) return;
  const int node = path[lane];
  const float time = sum_over_lanes(node < 0 ? 0 : time_step(a, root + node, value_head));
  if (lane > 0) return;
  memory.log_decays[row * memory.value_heads + value_head] = -a.decay_rate[value_head] * time;
  a.betas[row * memory.value_heads + value_head] = beta_of(a, row, value_head);
}

/// Grid: sequences, value heads. One token each, with the state read and written once.
__global__ void __launch_bounds__(32 * kStateWarps) token_kernel(const CachedDelta a) {
  __shared__ Four by_key[kStateWarps][32];
  __shared__ Four by_query[kStateWarps][32];
  const DeltaMemory& memory = a.memory;
  const int lane = threadIdx.x % 32;
  const int warp = threadIdx.x / 32;
  const int64_t row = blockIdx.x;
  const int head = blockIdx.y;
  const Heads heads(memory, head);
  const float* features = memory.features + row * memory.channels();
  const float* query = features + heads.query + warp * kStateRows;
  const float* key = features + heads.key + warp * kStateRows;
  float* stored = state_of(memory, a.step.sequences[row], head) + warp * kStateRows * kSize + lane * 4;
  const float decay = expf(memory.log_decays[row * memory.value_heads + head]);

  Four state[kStateRows];
  Four sum{};
#pragma unroll
  for (int i = 0; i < kStateRows; ++i) state[i] = four(stored + i * kSize) * decay;
#pragma unroll
  for (int i = 0; i < kStateRows; ++i) sum.add(key[i], state[i]);
  by_key[warp][lane] = sum;
  __syncthreads();

  Four update = four(features + heads.value + lane * 4);
  for (const auto& part : by_key) update.add(-1, part[lane]);
  update = update * a.betas[row * memory.value_heads + head];
  sum = {};
#pragma unroll
  for (int i = 0; i < kStateRows; ++i) {
    state[i].add(key[i], update);
    sum.add(query[i], state[i]);
  }
#pragma unroll
  for (int i = 0; i < kStateRows; ++i) four(stored + i * kSize) = state[i];
  by_query[warp][lane] = sum;
  __syncthreads();

  if (warp > 0) return;
  sum = {};
  for (const auto& part : by_query) sum.add(1, part[lane]);
  write_output(a, row, head, sum);
}

/// Grid: nodes by kNodesPerReading, value heads, sequences; a thread holds a column of the state.
/// What each node would write and read if nothing lay between it and the state: beta (v - e^G k S) and e^G q S.
__global__ void __launch_bounds__(kSize) readings_kernel(const CachedDelta a) {
  __shared__ Four probes[kNodesPerReading][2][kSize / 4];
  const DeltaMemory& memory = a.memory;
  const int column = threadIdx.x;
  const int head = blockIdx.y;
  const Heads heads(memory, head);
  const int nodes = min(kNodesPerReading, a.step.width - static_cast<int>(blockIdx.x) * kNodesPerReading);
  const int64_t first = blockIdx.z * a.step.width + blockIdx.x * kNodesPerReading;

  const float* stored = state_of(memory, a.step.sequences[blockIdx.z], head) + column;
  Four state[kSize / 4];
#pragma unroll
  for (int i = 0; i < kSize; ++i) state[i / 4].x[i % 4] = stored[i * kSize];
  for (int i = threadIdx.x; i < nodes * 64; i += kSize) {
    const float* features = memory.features + (first + i / 64) * memory.channels();
    probes[i / 64][i / 32 % 2][i % 32] = four(features + (i / 32 % 2 == 0 ? heads.key : heads.query) + i % 32 * 4);
  }
  __syncthreads();

#pragma unroll 2
  for (int node = 0; node < nodes; ++node) {
    const int64_t item = (first + node) * memory.value_heads + head;
    const float decay = expf(memory.log_decays[item]);
    const float beta = a.betas[item];
    const float value = memory.features[(first + node) * memory.channels() + heads.value + column];
    float by_key = 0;
    float by_query = 0;
#pragma unroll
    for (int i = 0; i < kSize / 4; ++i) {
      by_key += state[i].dot(probes[node][0][i]);
      by_query += state[i].dot(probes[node][1][i]);
    }
    a.readings[item * 2 * kSize + column] = beta * (value - decay * by_key);
    a.readings[(item * 2 + 1) * kSize + column] = decay * by_query;
  }
}

/// Grid: rows, key heads. The dot products of a node's key and query with each key on its path.
__global__ void __launch_bounds__(32 * kWarps) overlaps_kernel(const CachedDelta a) {
  const DeltaMemory& memory = a.memory;
  const int lane = threadIdx.x % 32;
  const int64_t row = blockIdx.x;
  const int64_t root = row - row % a.step.width;
  const float* queries = memory.features + blockIdx.y * kSize + lane * 4;
  const float* keys = queries + memory.key_heads * kSize;
  const Four query = four(queries + row * memory.channels());
  const Four key = four(keys + row * memory.channels());
  float* overlaps = a.overlaps + (row * memory.key_heads + blockIdx.y) * 2 * kPathLength;
  for (int depth = threadIdx.x / 32; depth <= a.step.depths[row]; depth += kWarps) {
    const Four other = four(keys + (root + a.step.paths[row * kPathLength + depth]) * memory.channels());
    const float with_key = sum_over_lanes(key.dot(other));
    const float with_query = sum_over_lanes(query.dot(other));
    if (lane == 0) {
      overlaps[depth] = with_key;
      overlaps[kPathLength + depth] = with_query;
    }
  }
}

/// Grid: rows, value heads by kWarps. A node's update and output are sums of its path's readings. Back substitution
/// from the node to the root finds their weights, so no node waits for another.
__global__ void __launch_bounds__(32 * kWarps) path_kernel(const CachedDelta a) {
  const DeltaMemory& memory = a.memory;
  const int lane = threadIdx.x % 32;
  const int head = blockIdx.y * kWarps + threadIdx.x / 32;
  if (head >= memory.value_heads) return;
  const int64_t row = blockIdx.x;
  const int64_t root = row - row % a.step.width;
  const int depth = a.step.depths[row];
  const int key_head = Heads(memory, head).key_head;
  const auto overlaps = [&](int64_t of) { return a.overlaps + (of * memory.key_heads + key_head) * 2 * kPathLength; };
  const auto item = [&](int64_t of) { return of * memory.value_heads + head; };

  const int node = a.step.paths[row * kPathLength + min(lane, depth)];
  const float log_decay = memory.log_decays[item(root + node)];
  const float beta = a.betas[item(root + node)];
  const float decay_to_row = expf(__shfl_sync(kAllLanes, log_decay, depth) - log_decay);
  float in_update = lane == depth ? 1 : 0;
  float in_output = lane <= depth ? decay_to_row * overlaps(row)[kPathLength + lane] : 0;
  Four update{};
  Four output = four(a.readings + (item(row) * 2 + 1) * kSize + lane * 4);
#pragma unroll 4
  for (int level = depth; level >= 0; --level) {
    const int64_t ancestor = root + __shfl_sync(kAllLanes, node, level);
    const Four reading = four(a.readings + item(ancestor) * 2 * kSize + lane * 4);
    const float overlap = overlaps(ancestor)[min(lane, level)];
    const float decay = expf(__shfl_sync(kAllLanes, log_decay, level) - log_decay);
    const float strength = __shfl_sync(kAllLanes, beta, level);
    const float coupling = lane < level ? strength * decay * overlap : 0;
    const float update_weight = __shfl_sync(kAllLanes, in_update, level);
    const float output_weight = __shfl_sync(kAllLanes, in_output, level);
    update.add(update_weight, reading);
    output.add(output_weight, reading);
    in_update -= coupling * update_weight;
    in_output -= coupling * output_weight;
  }
  four(memory.updates + item(row) * kSize + lane * 4) = update;
  write_output(a, row, head, output);
}

__device__ int nodes_on(const int32_t* path) { return __popc(__ballot_sync(kAllLanes, path[threadIdx.x % 32] >= 0)); }

/// Grid: value heads, sequences, layers.
__global__ void __launch_bounds__(32 * kStateWarps) fold_states_kernel(const FoldPath a) {
  const DeltaMemory& memory = a.memory;
  const int column = threadIdx.x % 32 * 4;
  const int first_row = threadIdx.x / 32 * kStateRows;
  const int head = blockIdx.x;
  const int32_t* path = a.paths + blockIdx.y * kPathLength;
  const int nodes = nodes_on(path);
  const int64_t root = blockIdx.z * a.row_capacity + blockIdx.y * a.width;
  const auto item = [&](int depth) { return (root + path[depth]) * memory.value_heads + head; };
  float* stored =
      state_of(memory, blockIdx.z * memory.max_sequences + a.sequences[blockIdx.y], head) + first_row * kSize + column;
  const float log_decay = memory.log_decays[item(nodes - 1)];

  Four state[kStateRows];
#pragma unroll
  for (int i = 0; i < kStateRows; ++i) state[i] = four(stored + i * kSize) * expf(log_decay);
  for (int depth = 0; depth < nodes; ++depth) {
    const float* key = memory.features + (root + path[depth]) * memory.channels() + Heads(memory, head).key + first_row;
    const Four update =
        four(memory.updates + item(depth) * kSize + column) * expf(log_decay - memory.log_decays[item(depth)]);
#pragma unroll
    for (int i = 0; i < kStateRows; ++i) state[i].add(key[i], update);
  }
#pragma unroll
  for (int i = 0; i < kStateRows; ++i) four(stored + i * kSize) = state[i];
}

/// Grid: heads of q, k and v, sequences, layers. Rows move only towards the front, so this works in place.
__global__ void __launch_bounds__(32) fold_recent_kernel(const FoldPath a) {
  const DeltaMemory& memory = a.memory;
  const int64_t channels = memory.channels();
  const int channel = blockIdx.x * kSize + threadIdx.x * 4;
  const int32_t* path = a.paths + blockIdx.y * kPathLength;
  const int nodes = nodes_on(path);
  const int kept = memory.taps - 1;
  const Bf16* inputs = memory.inputs + (blockIdx.z * a.row_capacity + blockIdx.y * a.width) * channels + channel;
  Bf16* recent =
      memory.recent + (blockIdx.z * memory.max_sequences + a.sequences[blockIdx.y]) * kept * channels + channel;
  for (int i = 0; i < kept; ++i) {
    const int depth = nodes - kept + i;
    four(recent + i * channels) =
        four(depth < 0 ? recent + (kept + depth) * channels : inputs + path[depth] * channels);
  }
}

constexpr unsigned blocks_for(int items, int per_block) { return (items + per_block - 1) / per_block; }

}  // namespace

void run(const CachedDelta& arguments, Stream stream) {
  const DeltaMemory& memory = arguments.memory;
  const Step& step = arguments.step;
  const int rows = step.batch_size * step.width;
  const dim3 every_head(rows, blocks_for(memory.channels() / kSize, kWarps));
  launch(features_kernel, every_head, 32 * kWarps, 0, stream, arguments);
  if (step.width == 1) {
    return launch(token_kernel, dim3(rows, memory.value_heads), 32 * kStateWarps, 0, stream, arguments);
  }
  const dim3 node_tiles(blocks_for(step.width, kNodesPerReading), memory.value_heads, step.batch_size);
  launch(readings_kernel, node_tiles, kSize, 0, stream, arguments);
  launch(overlaps_kernel, dim3(rows, memory.key_heads), 32 * kWarps, 0, stream, arguments);
  launch(path_kernel, dim3(rows, blocks_for(memory.value_heads, kWarps)), 32 * kWarps, 0, stream, arguments);
}

void run(const FoldPath& arguments, Stream stream) {
  const auto grid = [&](int heads) { return dim3(heads, arguments.batch_size, arguments.layers); };
  launch(fold_states_kernel, grid(arguments.memory.value_heads), 32 * kStateWarps, 0, stream, arguments);
  launch(fold_recent_kernel, grid(arguments.memory.channels() / kSize), 32, 0, stream, arguments);
}

}  // namespace blockdraft::kernels
