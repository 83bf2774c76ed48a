#include "target/formats/quantisation.h"

#include <algorithm>
#include <array>

#include "target/families/keys.h"
#include "target/formats/fp8_blocks.h"

namespace blockdraft {
namespace {

constexpr const char* kModelOptFile = "hf_quant_config.json";

/// Empty for a model that is not quantised.
Config options_of(const Config& model) {
  for (const Config& holder : {model, model.section("text_config")}) {
    for (const char* key : {"quantization_config", "compression_config"}) {
      if (holder.has(key)) return holder.section(key);
    }
  }
  return {Json::object(), model.origin()};
}

/// The objects under `key`, which holds them in a list or by name.
std::vector<Config> sections_in(const Config& options, const std::string& key) {
  std::vector<Config> sections;
  for (const Json& value : options.get(key, Json::array())) {
    sections.push_back(Config({{key, value}}, options.origin()).section(key));
  }
  return sections;
}

/// A size of -1 means a whole row.
void add_group(const Config& options, Quantisation& quantisation) {
  if (options.get("group_size", int64_t{-1}) > 0) quantisation.blocks.push_back({1, options.size("group_size")});
}

/// A group of floats has a byte for its scale. One of integers has two, and one for its zero point.
double packed_bytes(int64_t group, bool floats) { return 0.5 + (floats ? 1 : 3) / static_cast<double>(group); }

double packed_bytes(const Config& scheme, const std::string& bits_key) {
  if (scheme.get(bits_key, int64_t{4}) != 4) return 0;
  const auto group = scheme.get("group_size", int64_t{-1});
  return packed_bytes(group > 0 ? group : 1024, scheme.get("type", Json()) == "float");
}

/// 0 if any is.
double largest_of(const std::vector<double>& bytes) {
  return bytes.empty() || std::ranges::min(bytes) == 0 ? 0 : std::ranges::max(bytes);
}

/// Whether a list of modules, by name or pattern, has routed experts or a whole MLP.
bool names_experts(const Config& options, const std::string& key) {
  return std::ranges::any_of(options.get(key, Json::array()), [](const Json& entry) {
    std::string name = entry.is_string() ? entry.get<std::string>() : "";
    name.erase(name.find_last_not_of(".*$\\") + 1);
    return name.ends_with("mlp") ||
           (name.find("experts") != std::string::npos && name.find("shared") == std::string::npos);
  });
}

ScaleBlock read_block(const Config& options, const std::string& key) {
  const auto sizes = options.get<std::vector<int64_t>>(key);
  require(sizes.size() == 2 && std::ranges::min(sizes) > 0, options.origin(), ": \"", key,
          "\" must hold two positive sizes.");
  return {sizes[0], sizes[1]};
}

Quantisation read_fp8(const Config& options) {
  expect_one_of(options, "fmt", {"e4m3"});
  for (const char* key : {"expert_dtype", "store_dtype"}) expect_one_of(options, key, {"fp8"});
  return {.method = Quantisation::kFp8,
          .blocks = {options.has("weight_block_size") ? read_block(options, "weight_block_size") : kFp8Block}};
}

Quantisation read_compressed_tensors(const Config& options) {
  expect_one_of(options.section("sparsity_config"), "format", {"dense"});
  for (const Config& transform : sections_in(options.section("transform_config"), "config_groups")) {
    for (const Config& use : sections_in(transform, "apply")) {
      expect_one_of(use, "location", {"weight_input", "weight_output"});  // these are part of the stored weights
    }
  }
  Quantisation quantisation{.method = Quantisation::kCompressedTensors};
  std::vector<bool> symmetric;
  std::vector<double> bytes;
  std::vector<double> bytes_of_experts;
  for (const Config& group : sections_in(options, "config_groups")) {
    if (!group.has("weights")) continue;
    expect_one_of(group.has("format") ? group : options, "format",
                  {"float-quantized", "int-quantized", "naive-quantized", "pack-quantized", "nvfp4-pack-quantized",
                   "mxfp4-pack-quantized", "mxfp8-quantized", "mixed-precision"});
    const Config weights = group.section("weights");
    expect_one_of(weights, "num_bits", {2, 4, 8});
    add_group(weights, quantisation);
    if (weights.has("block_structure")) quantisation.blocks.push_back(read_block(weights, "block_structure"));
    symmetric.push_back(weights.get("symmetric", true));
    const Json order = weights.get("actorder", Json());
    bytes.push_back(order == "group" || order == "dynamic" || order == true ? 0 : packed_bytes(weights, "num_bits"));
    if (names_experts(group, "targets")) bytes_of_experts.push_back(bytes.back());
  }
  quantisation.four_bit_bytes = largest_of(bytes_of_experts.empty() ? bytes : bytes_of_experts);
  quantisation.has_zeros = !symmetric.empty() && std::ranges::count(symmetric, true) == 0;
  return quantisation;
}

/// Its own file, and the config of a drafter, have the keys one level down.
Quantisation read_modelopt(const Config& outer) {
  const Config options = outer.has("quantization") ? outer.section("quantization") : outer;
  std::vector<Config> schemes = sections_in(options, "quantized_layers");
  schemes.push_back(options);
  Quantisation quantisation{.method = Quantisation::kModelOpt, .blocks = {{1, 16}, {1, 32}}};
  for (const Config& scheme : schemes) {
    expect_one_of(
        scheme, "quant_algo",
        {"FP8", "FP8_PER_CHANNEL_PER_TOKEN", "MXFP8", "NVFP4", "W4A16_NVFP4", "W4A8_MXFP4_FP8", "MIXED_PRECISION"});
    add_group(scheme, quantisation);
  }
  if (options.get<std::string>("quant_algo", "").find("FP4") != std::string::npos &&
      !names_experts(options, "exclude_modules"))
    quantisation.four_bit_bytes = packed_bytes(16, /*floats=*/true);
  return quantisation;
}

Quantisation read_awq(const Config& options) {
  for (const char* key : {"version", "format", "checkpoint_format"}) expect_one_of(options, key, {"gemm", "GEMM"});
  expect_one_of(options, "bits", {4});
  Quantisation quantisation{.method = Quantisation::kAwq, .four_bit_bytes = packed_bytes(options, "bits")};
  add_group(options, quantisation);
  return quantisation;
}

Quantisation read_gptq(const Config& options) {
  const char* format_key = options.has("checkpoint_format") ? "checkpoint_format" : "format";
  expect_one_of(options, format_key, {"gptq", "gptq_v2"});
  expect_one_of(options, "is_marlin_format", {false});
  expect_one_of(options, "pack_dtype", {"int32"});
  expect_one_of(options, "adapter", {Json::object()});
  std::vector<Config> schemes = sections_in(options, "dynamic");  // exceptions for some modules
  schemes.push_back(options);
  Quantisation quantisation{.method = Quantisation::kGptq,
                            .zeros_less_one = options.get<std::string>(format_key, "gptq") == "gptq"};
  std::vector<double> bytes;
  for (const Config& scheme : schemes) {
    expect_one_of(scheme, "bits", {2, 4, 8});
    add_group(scheme, quantisation);
    bytes.push_back(scheme.get("desc_act", false) ? 0 : packed_bytes(scheme, "bits"));
  }
  quantisation.four_bit_bytes = largest_of(bytes);
  return quantisation;
}

/// gpt-oss's, in which only the experts are quantised.
Quantisation read_mxfp4(const Config& /*options*/) {
  return {.method = Quantisation::kMxfp4,
          .blocks = {{1, kMxGroup}},
          .four_bit_bytes = packed_bytes(kMxGroup, /*floats=*/true)};
}

using Reader = std::pair<std::string_view, Quantisation (*)(const Config& options)>;
constexpr auto kReaders = std::to_array<Reader>({{"fp8", read_fp8},
                                                 {"compressed-tensors", read_compressed_tensors},
                                                 {"modelopt", read_modelopt},
                                                 {"awq", read_awq},
                                                 {"gptq", read_gptq},
                                                 {"mxfp4", read_mxfp4}});

/// Earlier releases of ModelOpt, and bitsandbytes and MLX, state none.
std::string method_of(const Config& options) {
  if (options.has("quant_method")) return options.get<std::string>("quant_method");
  if (options.has("quant_algo") || options.has("quantization")) return "modelopt";
  return options.has("group_size") ? "mlx" : "bitsandbytes";
}

Quantisation parse(const Config& options) {
  if (options.values().empty()) return read_fp8(options);
  const std::string method = method_of(options);
  const auto* reader = std::ranges::find(kReaders, method, &Reader::first);
  require(reader != kReaders.end(), options.origin(), ": the quantisation \"", method,
          "\" is not implemented. Use the model's bf16 release, or one in FP8, compressed-tensors, ModelOpt, AWQ, "
          "GPTQ or MXFP4. For an adapter, name that with --target and the adapter with --adapter.");
  Quantisation quantisation = reader->second(options);
  quantisation.is_stated = true;
  if (names_experts(options, "ignore") || names_experts(options, "modules_to_not_convert"))
    quantisation.four_bit_bytes = 0;
  return quantisation;
}

}  // namespace

Quantisation Quantisation::read(const Path& folder) {
  const Config options = options_of(Config::read(folder / "config.json"));
  const bool in_own_file = options.values().empty() && std::filesystem::exists(folder / kModelOptFile);
  return parse(in_own_file ? Config::read(folder / kModelOptFile) : options);
}

double four_bit_bytes(const Config& model) {
  try {
    return parse(options_of(model)).four_bit_bytes;
  } catch (const UserError&) {
    return 0;
  }
}

ops::WeightFormat::Encoding stored_encoding(const Config& model) {
  const Config options = options_of(model);
  const bool in_blocks = options.get("quant_method", Json()) == "fp8" &&
                         options.get("weight_block_size", Json()) == Json::array({kFp8Block.rows, kFp8Block.columns});
  return in_blocks ? ops::WeightFormat::kFp8Blocks : ops::WeightFormat::kDense;
}

}  // namespace blockdraft
