// Grows a draft tree best first, and finds its accepted path. One warp takes each sequence.
#include "kernels/common/launch.cuh"
#include "kernels/decode/draft_tree.h"

namespace blockdraft::kernels {
namespace {

constexpr int kMaxNodes = kMaxCandidates + 1;
constexpr float kNoOffer = 1;  // real scores are log probabilities

struct Node {
  float score;
  int16_t parent;
  int16_t depth;
  int16_t rank;
};

/// An offer is a candidate for the next node. Node n offers its next sibling as number 2n and its first child as 2n +
/// 1, and each turn takes the offer with the best score. Ties go to the earliest in depth-first order, in which a
/// node's child and then its sibling take the node's place.
__global__ void __launch_bounds__(32) grow_kernel(const GrowTree a) {
  __shared__ Node nodes[kMaxNodes];
  __shared__ float offers[2 * kMaxNodes];
  __shared__ uint16_t orders[2 * kMaxNodes];
  const int lane = threadIdx.x;
  const int64_t first = static_cast<int64_t>(blockIdx.x) * a.levels * a.count;
  const auto place = [&](const Node& node) { return first + (node.depth - 1) * a.count + node.rank; };
  const auto offered = [&](int offer) {
    Node node = nodes[offer / 2];
    if (offer % 2 == 0) {
      ++node.rank;
    } else {
      node.parent = offer / 2;
      ++node.depth;
      node.rank = 0;
    }
    return node;
  };

  if (lane == 0) nodes[0] = {};
  unsigned vacated = 0;  // the order of the offer that was last taken
  for (int newest = 0; newest + 1 < a.width; ++newest) {
    __syncwarp();
    if (lane < 2) {
      const Node node = offered(2 * newest + lane);
      const bool exists = node.depth > 0 && node.depth <= a.levels && node.rank < a.count;
      offers[2 * newest + lane] = exists ? fminf(nodes[node.parent].score + a.log_probs[place(node)], 0) : kNoOffer;
    }
    __syncwarp();
    // The bits of a negative float rise as it falls, and 0 has the lowest of all.
    unsigned lowest_cost = UINT32_MAX;
    unsigned best = 0;  // its order, then the offer
    for (int offer = lane; offer < 2 * newest + 2; offer += 32) {
      const unsigned order = offer / 2 == newest ? vacated + 1 - offer % 2 : orders[offer] + (orders[offer] > vacated);
      orders[offer] = order;
      const unsigned cost = offers[offer] == kNoOffer ? UINT32_MAX : __float_as_uint(fabsf(offers[offer]));
      if (cost < lowest_cost || (cost == lowest_cost && order < best >> 16)) {
        lowest_cost = cost;
        best = order << 16 | offer;
      }
    }
    best = __reduce_min_sync(kAllLanes, lowest_cost == __reduce_min_sync(kAllLanes, lowest_cost) ? best : UINT32_MAX);
    const int taken = best & 0xffff;
    vacated = best >> 16;
    __syncwarp();
    if (lane == 0) {
      nodes[newest + 1] = offered(taken);
      nodes[newest + 1].score = offers[taken];
      offers[taken] = kNoOffer;
    }
  }
  __syncwarp();

  for (int node = lane; node < a.width; node += 32) {
    const int64_t row = static_cast<int64_t>(blockIdx.x) * a.width + node;
    a.tokens[row] = node == 0 ? a.anchors[blockIdx.x] : a.candidates[place(nodes[node])];
    a.depths[row] = nodes[node].depth;
    int ancestor = node;
    for (int depth = kPathLength - 1; depth >= 0; --depth) {
      const bool on_path = depth == nodes[ancestor].depth;
      a.paths[row * kPathLength + depth] = on_path ? ancestor : -1;
      if (on_path) ancestor = nodes[ancestor].parent;
    }
  }
}

/// The walk ends at the last node whose whole path the target would have chosen.
__global__ void __launch_bounds__(32) walk_kernel(const WalkTree a) {
  const int lane = threadIdx.x;
  const int64_t root = static_cast<int64_t>(blockIdx.x) * a.width;
  unsigned end = 0;
  for (int node = lane; node < a.width; node += 32) {
    const int32_t* path = a.paths + (root + node) * kPathLength;
    int depth = a.depths[root + node];
    while (depth > 0 && a.tokens[root + path[depth]] == a.choices[root + path[depth - 1]]) --depth;
    if (depth == 0) end = node;
  }
  end = __reduce_max_sync(kAllLanes, end);
  const int node = a.paths[(root + end) * kPathLength + lane];
  a.walked[blockIdx.x * kPathLength + lane] = node;
  a.emitted[blockIdx.x * kPathLength + lane] = node < 0 ? -1 : a.choices[root + node];
  if (lane == 0) {
    a.counts[blockIdx.x] = a.depths[root + end] + 1;
    a.last[blockIdx.x] = a.choices[root + end];
  }
}

}  // namespace

void run(const GrowTree& arguments, Stream stream) {
  launch(grow_kernel, arguments.sequences, 32, 0, stream, arguments);
}

void run(const WalkTree& arguments, Stream stream) {
  launch(walk_kernel, arguments.sequences, 32, 0, stream, arguments);
}

}  // namespace blockdraft::kernels
