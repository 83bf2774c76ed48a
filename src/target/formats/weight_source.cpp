#include "target/formats/weight_source.h"

#include <ATen/Context.h>
#include <ATen/ops/empty.h>

#include "base/random.h"

namespace blockdraft {

ops::Linear Inventory::read(const std::vector<TensorSpec>& parts, Storage storage) {
  for (const TensorSpec& part : parts) entries_.push_back({part, storage});
  return {.weight = allocate_joined(parts, at::kMeta).whole};
}

ops::Linear RandomWeights::read(const std::vector<TensorSpec>& parts, Storage storage) {
  const Joined joined = allocate_joined(parts, options_for(backend_, storage));
  at::Generator generator = at::globalContext().defaultGenerator(backend_.device()).clone();
  for (size_t i = 0; i < parts.size(); ++i) {
    uint64_t key = Random(seed_, Purpose::kWeights).bits();
    for (const char letter : parts[i].name) key = mix(key, letter);
    generator.set_current_seed(key);
    joined.parts[i].normal_(parts[i].mean, parts[i].deviation, generator);
  }
  return held_as(storage, backend_, joined.whole);
}

Joined allocate_joined(const std::vector<TensorSpec>& parts, const at::TensorOptions& options) {
  std::vector<int64_t> shape = parts.front().shape;
  std::vector<int64_t> lengths;
  shape[0] = 0;
  for (const TensorSpec& part : parts) shape[0] += lengths.emplace_back(part.shape[0]);
  // A weight that is cut from a freed temporary, such as the last weight's unquantised copy, would strand the rest of
  // it.
  if (options.device().is_cuda()) release_cached_memory(options.device());
  const Tensor whole = at::empty(shape, options);
  return {whole, whole.split_with_sizes(lengths)};
}

at::TensorOptions options_for(const ops::Backend& backend, Storage storage) {
  return backend.tensor_options().dtype(storage == Storage::kFp32 ? at::kFloat : backend.dtype());
}

ops::Linear held_as(Storage storage, const ops::Backend& backend, const Tensor& weight) {
  return storage == Storage::kQuantisable ? ops::in_precision(backend, {weight}) : ops::Linear{weight};
}

}  // namespace blockdraft
