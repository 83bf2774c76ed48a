#include "ops/decode/kv_cache.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/empty.h>

#include "ops/launch.h"

namespace blockdraft::ops {

namespace {

/// The pages of the tokens `offsets` after each sequence's length, and their places within those. Each is [S, any].
c10::List<std::optional<Tensor>> locate(const Places& places, const Tensor& offsets) {
  const Tensor positions = places.lengths.unsqueeze(1) + offsets;
  const c10::List<std::optional<Tensor>> entries{places.sequences.unsqueeze(1), positions.floor_divide(kPageTokens)};
  return {places.page_table.index(entries), positions.remainder(kPageTokens)};
}

/// A view of a cache or a layer with the pages and their tokens as its first two dimensions.
Tensor by_token(const Tensor& cache) { return cache.movedim({-4, -2}, {0, 1}); }

}  // namespace

Tensor new_kv_cache(const Backend& backend, int64_t layers, int64_t pages, int64_t kv_heads, int64_t head_size) {
  return at::empty({layers, 2, pages, kv_heads, kPageTokens, head_size}, backend.tensor_options());
}

kernels::KvLayout kv_layout(const Tensor& cache, const Places& places) {
  const auto size = [&](int dimension) { return static_cast<int>(cache.size(dimension)); };
  return {.page_table = dense(places.page_table),
          .pages_per_sequence = static_cast<int>(places.page_table.size(1)),
          .pages = size(-4),
          .kv_heads = size(-3),
          .head_size = size(-1)};
}

KeyValues read_key_values(const Backend& backend, const Tensor& layer, const Places& places) {
  if (backend.fuses("read_key_values", layer.size(-1) % 8 == 0)) {
    const int64_t tokens = places.sequences.size(0);
    const Tensor both = layer.new_empty({2, tokens, layer.size(-3), layer.size(-1)});
    launch(backend, kernels::ReadKeyValues{.layer = dense(layer),
                                           .layout = kv_layout(layer, places),
                                           .sequences = dense(places.sequences),
                                           .positions = dense(places.lengths),
                                           .keys = dense(both[0]),
                                           .values = dense(both[1]),
                                           .tokens = static_cast<int>(tokens)});
    return {both[0], both[1]};
  }
  const auto where = locate(places, at::arange(1, places.lengths.options()));
  return {by_token(layer[0]).index(where).squeeze(1).contiguous(),
          by_token(layer[1]).index(where).squeeze(1).contiguous()};
}

void store_key_values(const Backend& backend, const Tensor& layer, const Places& places, const KeyValues& rows) {
  const int64_t batch_size = places.sequences.size(0);
  const int64_t width = rows.keys.size(0) / batch_size;
  const bool aligned = layer.size(-1) % 8 == 0 && rows.keys.stride(0) % 8 == 0 && rows.values.stride(0) % 8 == 0;
  if (backend.fuses("store_key_values", aligned)) {
    return launch(backend, kernels::StoreKeyValues{.layer = dense(layer),
                                                   .layout = kv_layout(layer, places),
                                                   .keys = strided(rows.keys),
                                                   .values = strided(rows.values),
                                                   .key_stride = rows.keys.stride(0),
                                                   .value_stride = rows.values.stride(0),
                                                   .sequences = dense(places.sequences),
                                                   .lengths = dense(places.lengths),
                                                   .batch_size = static_cast<int>(batch_size),
                                                   .width = static_cast<int>(width)});
  }
  const auto where = locate(places, at::arange(width, places.lengths.options()));
  by_token(layer[0]).index_put_(where, rows.keys.unflatten(0, {batch_size, width}));
  by_token(layer[1]).index_put_(where, rows.values.unflatten(0, {batch_size, width}));
}

void keep_path(const Backend& backend, const Tensor& cache, const Places& places, const Tensor& paths) {
  const int64_t batch_size = places.sequences.size(0);
  if (backend.fuses("keep_path", cache.size(-1) % 8 == 0)) {
    return launch(backend, kernels::KeepPath{.cache = dense(cache),
                                             .layout = kv_layout(cache, places),
                                             .layers = static_cast<int>(cache.size(0)),
                                             .sequences = dense(places.sequences),
                                             .lengths = dense(places.lengths),
                                             .paths = dense(paths),
                                             .batch_size = static_cast<int>(batch_size)});
  }
  for (int64_t sequence = 0; sequence < batch_size; ++sequence) {
    const Tensor nodes = paths[sequence].masked_select(paths[sequence] >= 0);
    const Places own{places.sequences.narrow(0, sequence, 1), places.lengths.narrow(0, sequence, 1), places.page_table};
    by_token(cache).index_put_(locate(own, at::arange(nodes.size(0), nodes.options())),
                               by_token(cache).index(locate(own, nodes)));
  }
}

}  // namespace blockdraft::ops
