#include "target/formats/quantisation.h"

#include <array>

#include "target/formats/fp8_blocks.h"

namespace blockdraft {
namespace {

auto readers() { return std::array{&fp8_blocks()}; }

}  // namespace

ops::WeightFormat::Encoding stored_encoding(const Config& model) {
  if (!model.has("quantization_config")) return ops::WeightFormat::kDense;
  const Config options = model.section("quantization_config");
  const auto method = options.get<std::string>("quant_method", "bitsandbytes");
  for (const Quantisation* reader : readers()) {
    if (reader->method != method) continue;
    reader->check_config(options);
    return reader->encoding;
  }
  refuse(model.origin(), ": the quantisation \"", method,
         "\" is not implemented. Use the model's bf16 release or its official FP8 one.");
}

const Quantisation* quantisation_of(const NamedTensors& tensors, const std::string& name) {
  for (const Quantisation* reader : readers()) {
    if (reader->stores(tensors, name)) return reader;
  }
  return nullptr;
}

}  // namespace blockdraft
