// The ways in which a checkpoint may store a quantised matrix. Each is one reader, listed in quantisation.cpp.
#pragma once

#include <optional>

#include "base/json.h"
#include "base/safetensors.h"
#include "target/formats/weight_source.h"

namespace blockdraft {

/// `tensors` are a checkpoint's, on the host. A matrix goes by the name that it would have unquantised.
struct Quantisation {
  std::string_view method;  // "quant_method" in config.json
  ops::WeightFormat::Encoding encoding;
  /// Refuses a "quantization_config" with options that are not implemented.
  void (*check_config)(const Config& options);
  /// Whether the matrix is stored in this way.
  bool (*stores)(const NamedTensors& tensors, const std::string& name);
  /// The tensors that go with its values, such as scales.
  std::vector<TensorSpec> (*companions)(const TensorSpec& matrix);
  /// In fp32 on the device. Only the stored bytes cross to it.
  Tensor (*dequantise)(const NamedTensors& tensors, const std::string& name, at::Device device);
  /// `parts` joined on the device and still quantised, if the backend can multiply by them as they are.
  std::optional<ops::Linear> (*keep)(const NamedTensors& tensors, const std::vector<TensorSpec>& parts,
                                     const ops::Backend& backend);
};

/// How a model's config says that its matrices are stored. Refuses a quantisation that has no reader.
ops::WeightFormat::Encoding stored_encoding(const Config& model);

/// Null for a tensor that is not quantised.
const Quantisation* quantisation_of(const NamedTensors& tensors, const std::string& name);

}  // namespace blockdraft
