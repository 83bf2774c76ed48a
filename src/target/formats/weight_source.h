// Where a target's weights come from: a checkpoint, a random generator, or nowhere when only their shapes matter.
#pragma once

#include <string>
#include <vector>

#include "ops/gemm/linear.h"

namespace blockdraft {

using at::Tensor;

struct TensorSpec {
  std::string name;  // as in a checkpoint, less the prefix of the language model
  std::vector<int64_t> shape;
  double mean = 0;  // of a random stand-in
  double deviation = 0;
};

enum class Storage {
  kCompute,      // the backend's dtype
  kFp32,         // whatever the backend's precision
  kQuantisable,  // a matrix that may be held in FP8
  kExperts,      // the same, and it stays in four bits if it is stored so
};

inline bool may_be_quantised(Storage storage) {
  return storage == Storage::kQuantisable || storage == Storage::kExperts;
}

/// The columns that share a scale in MXFP4.
constexpr int64_t kMxGroup = 32;

class WeightSource {
 public:
  virtual ~WeightSource() = default;

  /// `parts` joined along their first dimension, on the device, as the weight of a Linear with no bias.
  virtual ops::Linear read(const std::vector<TensorSpec>& parts, Storage storage) = 0;
  /// Of the tensors that it reads as Storage::kCompute.
  virtual at::TensorOptions options() const = 0;

  Tensor tensor(const TensorSpec& spec, Storage storage = Storage::kCompute) { return read({spec}, storage).weight; }
};

/// Lists what is asked of it, and answers with tensors that have a shape and no memory.
class Inventory final : public WeightSource {
 public:
  struct Entry {
    TensorSpec spec;
    Storage storage;
  };

  ops::Linear read(const std::vector<TensorSpec>& parts, Storage storage) override;
  at::TensorOptions options() const override { return at::kMeta; }
  const std::vector<Entry>& entries() const { return entries_; }

 private:
  std::vector<Entry> entries_;
};

/// Draws on the device. A tensor's values depend only on the seed and its name.
class RandomWeights final : public WeightSource {
 public:
  /// With `packs_experts` those are drawn in MXFP4.
  RandomWeights(const ops::Backend& backend, uint64_t seed, bool packs_experts = false)
      : backend_(backend), seed_(seed), packs_experts_(packs_experts) {}

  ops::Linear read(const std::vector<TensorSpec>& parts, Storage storage) override;
  at::TensorOptions options() const override { return backend_.tensor_options(); }

 private:
  at::Generator generator_for(const TensorSpec& part) const;
  ops::Linear draw_mxfp4(const std::vector<TensorSpec>& parts) const;

  const ops::Backend& backend_;
  uint64_t seed_;
  bool packs_experts_;
};

/// Memory for `parts` end to end, and the view of it that each is to fill.
struct Joined {
  Tensor whole;
  std::vector<Tensor> parts;
};
Joined allocate_joined(const std::vector<TensorSpec>& parts, const at::TensorOptions& options);
/// The same for matrices of which one element stands for `columns` of theirs.
Joined allocate_packed(std::vector<TensorSpec> parts, int64_t columns, const at::TensorOptions& options);

at::TensorOptions options_for(const ops::Backend& backend, Storage storage);

/// `weight`, quantised if both its storage and the backend's precision say so.
ops::Linear held_as(Storage storage, const ops::Backend& backend, const Tensor& weight);

}  // namespace blockdraft
