#include "target/formats/weight_source.h"

#include <ATen/Context.h>
#include <ATen/ops/empty.h>

#include "base/random.h"
#include "ops/gemm/four_bits.h"

namespace blockdraft {

ops::Linear Inventory::read(const std::vector<TensorSpec>& parts, Storage storage) {
  for (const TensorSpec& part : parts) entries_.push_back({part, storage});
  return {.weight = allocate_joined(parts, at::kMeta).whole};
}

ops::Linear RandomWeights::read(const std::vector<TensorSpec>& parts, Storage storage) {
  if (storage == Storage::kExperts && packs_experts_ && parts.front().shape[1] % kMxGroup == 0)
    return draw_mxfp4(parts);
  const Joined joined = allocate_joined(parts, options_for(backend_, storage));
  for (size_t i = 0; i < parts.size(); ++i)
    joined.parts[i].normal_(parts[i].mean, parts[i].deviation, generator_for(parts[i]));
  return held_as(storage, backend_, joined.whole);
}

at::Generator RandomWeights::generator_for(const TensorSpec& part) const {
  uint64_t key = Random(seed_, Purpose::kWeights).bits();
  for (const char letter : part.name) key = mix(key, letter);
  at::Generator generator = at::globalContext().defaultGenerator(backend_.device()).clone();
  generator.set_current_seed(key);
  return generator;
}

ops::Linear RandomWeights::draw_mxfp4(const std::vector<TensorSpec>& parts) const {
  constexpr double kDeviationOfCodes = 2.93;
  const at::TensorOptions bytes = options().dtype(at::kByte);
  const Tensor codes = allocate_packed(parts, 2, bytes).whole.random_(generator_for(parts.front()));
  const Tensor scales = allocate_packed(parts, kMxGroup, bytes).whole.fill_(127);
  return ops::four_bit_layer(codes, scales, {},
                             codes.new_full({codes.size(0)}, parts.front().deviation / kDeviationOfCodes, at::kFloat));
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

Joined allocate_packed(std::vector<TensorSpec> parts, int64_t columns, const at::TensorOptions& options) {
  for (TensorSpec& part : parts) part.shape[1] /= columns;
  return allocate_joined(parts, options);
}

at::TensorOptions options_for(const ops::Backend& backend, Storage storage) {
  return backend.tensor_options().dtype(storage == Storage::kFp32 ? at::kFloat : backend.dtype());
}

ops::Linear held_as(Storage storage, const ops::Backend& backend, const Tensor& weight) {
  return may_be_quantised(storage) ? ops::in_precision(backend, {weight}) : ops::Linear{weight};
}

}  // namespace blockdraft
