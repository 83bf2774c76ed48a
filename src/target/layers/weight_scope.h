// Reads the weights of one module of a target, by the names that checkpoints give them.
#pragma once

#include <utility>

#include "ops/rowwise/norm.h"
#include "target/formats/weight_source.h"

namespace blockdraft {

struct NormSpec {
  double eps = 0;
  bool plus_one = false;  // the gain is 1 + the stored weight
};

/// The tensors under one name, such as "layers.3.mlp.".
class WeightScope {
 public:
  /// The modules whose outputs a merged projection lays side by side, each with its width.
  using Outputs = std::vector<std::pair<std::string, int64_t>>;

  /// Of the random values that stand in for gains and biases. It keeps activations near unit size, as in a real model.
  static constexpr double kVectorDeviation = 0.1;

  WeightScope(WeightSource& source, int64_t hidden, NormSpec norm, std::string stem = "")
      : source_(source), hidden_(hidden), norm_(norm), stem_(std::move(stem)) {}

  WeightScope operator/(const std::string& module) const { return {source_, hidden_, norm_, stem_ + module + "."}; }

  int64_t hidden() const { return hidden_; }
  double norm_eps() const { return norm_.eps; }

  ops::Linear linear(const Outputs& outputs, int64_t inputs, bool biased = false,
                     Storage storage = Storage::kQuantisable) const;
  /// For small projections of the hidden state, such as routers, which checkpoints never quantise.
  ops::Linear unquantised_linear(const Outputs& outputs, bool biased = false) const {
    return linear(outputs, hidden_, biased, Storage::kCompute);
  }
  ops::Norm norm(const std::string& module, int64_t width, const std::string& gain = "weight") const;
  ops::Norm norm_without_gain(int64_t width) const;
  /// `mean` and `deviation` are those of a random stand-in.
  Tensor fp32(const std::string& name, std::vector<int64_t> shape, double mean, double deviation) const;

 private:
  WeightSource& source_;
  int64_t hidden_;
  NormSpec norm_;
  std::string stem_;
};

}  // namespace blockdraft
