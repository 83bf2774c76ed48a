#include "ops/decode/kv_cache.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/empty.h>

#include "ops/launch.h"

namespace blockdraft::ops {

Tensor new_kv_cache(const Backend& backend, int64_t layers, int64_t max_sequences, int64_t kv_heads, int64_t capacity,
                    int64_t head_size) {
  return at::empty({layers, 2, max_sequences, kv_heads, capacity, head_size}, backend.tensor_options());
}

kernels::KvShape kv_shape(const Tensor& cache) {
  const auto size = [&](int dimension) { return static_cast<int>(cache.size(dimension)); };
  return {.max_sequences = size(-4), .kv_heads = size(-3), .capacity = size(-2), .head_size = size(-1)};
}

void store_key_values(const Backend& backend, const Tensor& layer, const Places& places, const KeyValues& rows) {
  const int64_t batch_size = places.sequences.size(0);
  const int64_t width = rows.keys.size(0) / batch_size;
  const bool aligned = layer.size(-1) % 8 == 0 && rows.keys.stride(0) % 8 == 0 && rows.values.stride(0) % 8 == 0;
  if (backend.fuses("store_key_values", aligned)) {
    return launch(backend, kernels::StoreKeyValues{.layer = dense(layer),
                                                   .shape = kv_shape(layer),
                                                   .keys = strided(rows.keys),
                                                   .values = strided(rows.values),
                                                   .key_stride = rows.keys.stride(0),
                                                   .value_stride = rows.values.stride(0),
                                                   .sequences = dense(places.sequences),
                                                   .lengths = dense(places.lengths),
                                                   .batch_size = static_cast<int>(batch_size),
                                                   .width = static_cast<int>(width)});
  }
  const c10::List<std::optional<Tensor>> where{
      places.sequences.unsqueeze(1), places.lengths.unsqueeze(1) + at::arange(width, places.lengths.options())};
  layer[0].transpose(1, 2).index_put_(where, rows.keys.unflatten(0, {batch_size, width}));
  layer[1].transpose(1, 2).index_put_(where, rows.values.unflatten(0, {batch_size, width}));
}

void keep_path(const Backend& backend, const Tensor& cache, const Places& places, const Tensor& paths) {
  const int64_t batch_size = places.sequences.size(0);
  if (backend.fuses("keep_path", cache.size(-1) % 8 == 0)) {
    return launch(backend, kernels::KeepPath{.cache = dense(cache),
                                             .shape = kv_shape(cache),
                                             .layers = static_cast<int>(cache.size(0)),
                                             .sequences = dense(places.sequences),
                                             .lengths = dense(places.lengths),
                                             .paths = dense(paths),
                                             .batch_size = static_cast<int>(batch_size)});
  }
  for (int64_t sequence = 0; sequence < batch_size; ++sequence) {
    const Tensor nodes = paths[sequence].masked_select(paths[sequence] >= 0);
    const Tensor rows =
        cache.select(2, places.sequences[sequence].item<int64_t>()).slice(3, places.lengths[sequence].item<int64_t>());
    rows.narrow(3, 0, nodes.size(0)).copy_(rows.index_select(3, nodes));
  }
}

}  // namespace blockdraft::ops
