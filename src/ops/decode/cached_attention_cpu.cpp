// Decoding attention on the CPU, as a vectorised loop that reads the KV cache in place. ATen would need a copy of the
// cache, or a GEMM for every sequence and head.
#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>
#include <vector>

#include <ATen/ops/zeros_like.h>

#include "ops/decode/cached_attention.h"
#include "ops/parallel.h"

// One copy of the function for each vector width, chosen when the library loads. Sanitizers are not ready by then,
// and Clang cannot flatten such copies.
#if defined(__x86_64__) && !defined(__clang__) && !defined(__SANITIZE_THREAD__)
#define FOR_EACH_VECTOR_WIDTH __attribute__((target_clones("arch=x86-64-v3", "default"), flatten))
#else
#define FOR_EACH_VECTOR_WIDTH
#endif

namespace blockdraft::ops {
namespace {

using Floats = float __attribute__((vector_size(4 * kCpuLanes), aligned(4), may_alias));
using Words = uint32_t __attribute__((vector_size(4 * kCpuLanes)));
using HalfWords = uint16_t __attribute__((vector_size(2 * kCpuLanes), aligned(2), may_alias));

Floats& lanes(float* at) { return *reinterpret_cast<Floats*>(at); }

void load_as_floats(const float* from, Floats& to) { to = *reinterpret_cast<const Floats*>(from); }

void load_as_floats(const at::BFloat16* from, Floats& to) {
  const Words bits = __builtin_convertvector(*reinterpret_cast<const HalfWords*>(from), Words) << 16;
  std::memcpy(&to, &bits, sizeof to);
}

float sum_of(const Floats& x) {
  const auto four = __builtin_shufflevector(x, x, 0, 1, 2, 3) + __builtin_shufflevector(x, x, 4, 5, 6, 7);
  return (four[0] + four[2]) + (four[1] + four[3]);
}

/// The query heads of one node that share a KV head.
struct Group {
  float* queries;      // [heads, size], scaled
  float* out;          // [heads, size], zeros
  const float* sinks;  // [heads], or null
  int64_t heads;
  int64_t size;
  std::vector<int64_t> visible;  // the offset of each token that it sees, among the keys or the values
};

template <class Element>
void attend(const Group& group, const Element* keys, const Element* values) {
  const int64_t size = group.size;
  const auto count = std::ssize(group.visible);
  std::vector<float> weights(count);
  Floats loaded;
  for (int64_t head = 0; head < group.heads; ++head) {
    float* query = group.queries + head * size;
    float* out = group.out + head * size;
    float top = -INFINITY;
    for (int64_t i = 0; i < count; ++i) {
      const Element* key = keys + group.visible[i];
      Floats dots{};
#pragma GCC unroll 4
      for (int64_t at = 0; at < size; at += kCpuLanes) {
        load_as_floats(key + at, loaded);
        dots += loaded * lanes(query + at);
      }
      weights[i] = sum_of(dots);
      top = std::max(top, weights[i]);
    }
    float total = group.sinks != nullptr ? std::exp(group.sinks[head] - top) : 0;
    for (float& weight : weights) {
      weight = std::exp(weight - top);
      total += weight;
    }
    for (int64_t i = 0; i < count; ++i) {
      const Element* value = values + group.visible[i];
      const float weight = weights[i] / total;
#pragma GCC unroll 4
      for (int64_t at = 0; at < size; at += kCpuLanes) {
        load_as_floats(value + at, loaded);
        lanes(out + at) += loaded * weight;
      }
    }
  }
}

FOR_EACH_VECTOR_WIDTH void attend(const Group& group, const Tensor& layer, int64_t plane) {
  if (layer.scalar_type() == at::kFloat) {
    const auto* data = layer.const_data_ptr<float>();
    return attend(group, data, data + plane);
  }
  const auto* data = layer.const_data_ptr<at::BFloat16>();
  attend(group, data, data + plane);
}

std::vector<int64_t> visible_positions(const kernels::Step& step, int64_t row, const Visibility& visibility) {
  const int length = step.lengths[row / step.width];
  const int depth = step.depths[row];
  const int64_t reach = visibility.window > 0 ? visibility.window : length + step.width;
  const int64_t first = std::clamp<int64_t>(length + depth - reach + 1, 0, length);
  std::vector<int64_t> positions(length - first);
  std::iota(positions.begin(), positions.end(), first);
  const int64_t own = visibility.causal ? depth : row % step.width;
  const int64_t end = visibility.causal ? own + 1 : std::min<int64_t>(own + reach, step.width);
  for (int64_t place = std::max<int64_t>(own - reach + 1, 0); place < end; ++place) {
    positions.push_back(length + (visibility.causal ? step.paths[row * kPathLength + place] : place));
  }
  return positions;
}

}  // namespace

Tensor cached_attention_on_cpu(const Tensor& queries, const Tensor& layer, const Step& step,
                               const Visibility& visibility, const Tensor& sinks) {
  const kernels::KvLayout layout = kv_layout(layer, step.places);
  const kernels::Step rows = step.for_kernel();
  const int64_t heads = queries.size(1) / layout.kv_heads;
  const Tensor scaled = (queries.to(at::kFloat) / std::sqrt(layout.head_size)).contiguous();
  const Tensor out = at::zeros_like(scaled);
  // Heads go outermost, which gives every thread the same mix of long and short sequences.
  for_each_in_parallel(layout.kv_heads * queries.size(0), [&](int64_t item) {
    const int64_t row = item % queries.size(0);
    const auto kv_head = static_cast<int>(item / queries.size(0));
    const int64_t offset = (row * layout.kv_heads + kv_head) * heads * layout.head_size;
    std::vector<int64_t> visible = visible_positions(rows, row, visibility);
    for (int64_t& each : visible)
      each = layout.offset(rows.sequences[row / rows.width], kv_head, static_cast<int>(each));
    attend({.queries = scaled.data_ptr<float>() + offset,
            .out = out.data_ptr<float>() + offset,
            .sinks = sinks.defined() ? sinks.const_data_ptr<float>() + kv_head * heads : nullptr,
            .heads = heads,
            .size = layout.head_size,
            .visible = std::move(visible)},
           layer, layout.plane());
  });
  return out.to(queries.scalar_type());
}

}  // namespace blockdraft::ops
