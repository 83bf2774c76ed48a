// Reading and writing the safetensors format.
#pragma once

#include <map>
#include <string>

#include <ATen/core/Tensor.h>

#include "base/files.h"

namespace blockdraft {

using NamedTensors = std::map<std::string, at::Tensor>;
using Metadata = std::map<std::string, std::string>;

/// The tensors are read-only views that keep their file mapped.
struct TensorFile {
  NamedTensors tensors;
  Metadata metadata;
};

TensorFile read_safetensors(const Path& path);

/// Every tensor of `model.safetensors` in `folder`, or of the shards that its index lists.
NamedTensors read_model_tensors(const Path& folder);

/// A hash of those tensors, from their names, shapes and first bytes.
std::string model_fingerprint(const Path& folder);

/// Atomic. The tensors may be on any device.
void write_safetensors(const Path& path, const NamedTensors& tensors, const Metadata& metadata = {{"format", "pt"}});

/// The memory of a contiguous CPU tensor.
Bytes bytes_of(const at::Tensor& tensor);

}  // namespace blockdraft
