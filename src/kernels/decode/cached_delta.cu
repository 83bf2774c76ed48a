// Gated DeltaNet for one decoding step. A warp takes one head of one node, with four channels in each lane; when it
// follows a node's path, lane d takes the ancestor at depth d. A tree is treated as one chunk of the delta rule, in
// which a node sees only its ancestors. ops/decode/cached_delta.cpp has the equations.
#include "kernels/common/launch.cuh"
#include "kernels/decode/cached_delta.h"

namespace blockdraft::kernels {
namespace {

constexpr int kSize = kCachedDeltaSize;
constexpr int kWarps = 4;
constexpr int kStateWarps = 8;  // share the rows of a state
constexpr int kStateRows = kSize / kStateWarps;
constexpr int kNodesPerReading = 8;
constexpr unsigned kAllLanes = 0xffffffffU;

struct alignas(16) Four {
  float x[4];

  __device__ Four operator*(float factor) const { return {x[0] * factor, x[1] * factor, x[2] * factor, x[3] * factor}; }
  __device__ void add(float factor, const Four& other) {
    for (int i = 0; i < 4; ++i) x[i] += factor * other.x[i];
  }
  __device__ float dot(const Four& other) const {
    return x[0] * other.x[0] + x[1] * other.x[1] + x[2] * other.x[2] + x[3] * other.x[3];
  }
};

struct alignas(8) FourBf16 {
  Bf16 x[4];
};

__device__ Four& four(float* at) { return *reinterpret_cast<Four*>(at); }
__device__ const Four& four(const float* at) { return *reinterpret_cast<const Four*>(at); }
__device__ FourBf16& four(Bf16* at) { return *reinterpret_cast<FourBf16*>(at); }
__device__ const FourBf16& four(const Bf16* at) { return *reinterpret_cast<const FourBf16*>(at); }

__device__ float sum_over_lanes(float value) {
  for (int distance = 16; distance > 0; distance /= 2) value += __shfl_xor_sync(kAllLanes, value, distance);
  return value;
}

__device__ float sigmoid(float x) { return 1 / (1 + expf(-x)); }
__device__ float softplus(float x) { return x > 20 ? x : log1pf(expf(x)); }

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

__device__ float* state_of(const DeltaMemory& memory, int64_t cache_index, int head) {
  return memory.states + (cache_index * memory.value_heads + head) * kSize * kSize;
}

/// The gated norm, by one warp.
__device__ void write_output(const CachedDelta& a, int64_t row, int head, const Four& read) {
  const int column = threadIdx.x % 32 * 4;
  const float scale = rsqrtf(sum_over_lanes(read.dot(read)) / kSize + a.eps);
  const FourBf16 gates = four(a.z + row * a.z_stride + head * kSize + column);
  FourBf16 out;
  for (int i = 0; i < 4; ++i) {
    const float gate = __bfloat162float(gates.x[i]);
    out.x[i] = __float2bfloat16(read.x[i] * scale * a.gain[column + i] * gate * sigmoid(gate));
  }
  four(a.out + (row * a.memory.value_heads + head) * kSize + column) = out;
}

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
    const Four weight = four(a.conv + tap * channels + channel);
    for (int i = 0; i < 4; ++i) sum.x[i] += weight.x[i] * __bfloat162float(input.x[i]);
    if (a.step.width == 1 && tap > 0) four(recent + (tap - 1) * channels) = input;
    if (a.step.width > 1 && tap == kept) four(memory.inputs + row * channels + channel) = input;
  }
  for (float& x : sum.x) x *= sigmoid(x);

  const int value_head = head - 2 * memory.key_heads;
  if (value_head < 0) {
    sum = sum * (rsqrtf(sum_over_lanes(sum.dot(sum)) + 1e-6F) * (head < memory.key_heads ? rsqrtf(kSize) : 1));
  } else {
    const int node = path[lane];
    const float rate =
        node < 0 ? 0 : softplus(__bfloat162float(a.a[(root + node) * a.a_stride + value_head]) + a.dt_bias[value_head]);
    const float log_decay = -a.decay_rate[value_head] * sum_over_lanes(rate);
    if (lane == 0) {
      memory.log_decays[row * memory.value_heads + value_head] = log_decay;
      a.betas[row * memory.value_heads + value_head] = sigmoid(__bfloat162float(a.b[row * a.b_stride + value_head]));
    }
  }
  four(memory.features + row * channels + channel) = sum;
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

/// The saved updates of one head, with which its state is decay * stored + the sum of key update^T.
struct DeferredUpdates {
  float decay = 1;
  float keys[kStepsPerWrite];    // the entries for the state's row threadIdx.x, decayed since their steps
  Four updates[kStepsPerWrite];  // for the lane's four columns

  /// Those past `count` are zeros.
  __device__ DeferredUpdates(const float* saved, int count) {
#pragma unroll
    for (int index = kStepsPerWrite - 1; index >= 0; --index) {
      const float* own = saved + index * kDeferredFloats;
      keys[index] = decay * (index < count ? own[threadIdx.x] : 0);
      updates[index] = index < count ? four(own + kSize + threadIdx.x % 32 * 4) : Four{};
      decay *= expf(index < count ? own[2 * kSize] : 0);
    }
  }

  /// For row `row` of the warp's 32.
  __device__ Four applied_to(const Four& stored, int row) const {
    Four state = stored * decay;
#pragma unroll
    for (int index = 0; index < kStepsPerWrite; ++index) {
      state.add(__shfl_sync(kAllLanes, keys[index], row), updates[index]);
    }
    return state;
  }
};

/// Grid: value heads, sequences. One token each, whose update is only saved. So no row of the state waits for a sum
/// over the others, and the state streams through few registers, which lets several thread blocks hide each other's
/// waits.
__global__ void __launch_bounds__(kSize, 4) deferring_token_kernel(const CachedDelta a) {
  __shared__ Four by_key[kSize / 32][32];
  __shared__ Four by_query[kSize / 32][32];
  const DeltaMemory& memory = a.memory;
  const int lane = threadIdx.x % 32;
  const int warp = threadIdx.x / 32;
  const int head = blockIdx.x;
  const int64_t row = blockIdx.y;
  const int64_t sequence = a.step.sequences[row];
  const int waiting = a.deferred_counts[row];
  const Heads heads(memory, head);
  const float* features = memory.features + row * memory.channels();
  float* stored = state_of(memory, sequence, head) + warp * 32 * kSize + lane * 4;
  float* saved = a.deferred + (sequence * memory.value_heads + head) * kStepsPerWrite * kDeferredFloats;
  const float own_key = features[heads.key + threadIdx.x];
  const float own_query = features[heads.query + threadIdx.x];
  const DeferredUpdates earlier(saved, waiting);

  Four key_sum{};
  Four query_sum{};
#pragma unroll 1
  for (int first = 0; first < 32; first += kStateRows) {
    Four rows[kStateRows];
#pragma unroll
    for (int i = 0; i < kStateRows; ++i) rows[i] = four(stored + (first + i) * kSize);
#pragma unroll
    for (int i = 0; i < kStateRows; ++i) {
      const Four state = earlier.applied_to(rows[i], first + i);
      if (waiting == kStepsPerWrite) four(stored + (first + i) * kSize) = state;
      key_sum.add(__shfl_sync(kAllLanes, own_key, first + i), state);
      query_sum.add(__shfl_sync(kAllLanes, own_query, first + i), state);
    }
  }
  by_key[warp][lane] = key_sum;
  by_query[warp][lane] = query_sum;
  __syncthreads();
  if (warp > 0) return;

  const float log_decay = memory.log_decays[row * memory.value_heads + head];
  const float decay = expf(log_decay);
  const Four key = four(features + heads.key + lane * 4);
  Four update = four(features + heads.value + lane * 4);
  for (const auto& part : by_key) update.add(-decay, part[lane]);
  update = update * a.betas[row * memory.value_heads + head];
  Four read = update * sum_over_lanes(key.dot(four(features + heads.query + lane * 4)));
  for (const auto& part : by_query) read.add(decay, part[lane]);
  write_output(a, row, head, read);

  float* own = saved + waiting % kStepsPerWrite * kDeferredFloats;
  four(own + lane * 4) = key;
  four(own + kSize + lane * 4) = update;
  if (lane == 0) own[2 * kSize] = log_decay;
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
  if (step.width == 1 && arguments.deferred_counts != nullptr) {
    return launch(deferring_token_kernel, dim3(memory.value_heads, rows), kSize, 0, stream, arguments);
  }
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
