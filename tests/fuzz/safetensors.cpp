// A file of tensors. Each tensor that it yields must lie inside it.
#include "base/safetensors.h"

#include "fuzz/input.h"

void blockdraft::fuzz::parse(std::string_view input, const Path& folder) {
  // Without an index the model is one file, and with one it is sharded.
  const std::string_view index = take_text(input);
  write(folder / (index.empty() ? "model.safetensors" : "shard"), input);
  write(folder / "model.safetensors.index.json", index);
  for (const auto& [name, tensor] : read_model_tensors(folder)) {
    const Bytes bytes = bytes_of(tensor);
    const std::string_view contents(reinterpret_cast<const char*>(bytes.data()), bytes.size());
    TORCH_CHECK(input.find(contents) != std::string_view::npos, name, " is not a part of the file");
  }
}
