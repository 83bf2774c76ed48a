// A checkpoint's tensors by the names and shapes that they would have unquantised, whichever layout stores them.
#pragma once

#include <optional>

#include "base/safetensors.h"
#include "target/formats/quantisation.h"

namespace blockdraft {

/// A weight that is still on the host.
struct StoredTensor {
  std::vector<at::Tensor> parts;          // all that the checkpoint holds of it
  std::optional<QuantisedMatrix> matrix;  // without one, it is its only part

  /// Another dtype is converted on the device of `out`, so that the host holds no copy.
  void copy_to(const at::Tensor& out) const;
};

/// Whether the weight `name` is among the tensors, quantised or not.
bool holds_weight(const NamedTensors& tensors, const std::string& name);
/// Removes a module's weight `name` with its scales, and returns them by the ends of their names, such as
/// "weight_scale".
NamedTensors extract_weight(NamedTensors& tensors, const std::string& name);

class StoredTensors {
 public:
  /// Messages begin with `origin`, and put `prefix` before the name of any tensor but the head's.
  StoredTensors(NamedTensors tensors, Quantisation quantisation, std::string origin, std::string prefix = "");

  /// Removes a weight. Refuses one that is missing, misshapen or quantised in a way that is not implemented.
  StoredTensor take(const std::string& name, at::IntArrayRef shape);
  /// The stored name of a tensor that was not taken, if any was left that changes what the model computes.
  std::optional<std::string> leftover() const;

 private:
  class MatrixReader;

  std::string stored_name(const std::string& name) const;
  at::Tensor remove(const std::string& name);
  void require_shape(const std::string& name, const at::Tensor& tensor, at::IntArrayRef shape) const;

  NamedTensors tensors_;
  Quantisation quantisation_;
  std::string origin_;
  std::string prefix_;
};

}  // namespace blockdraft
