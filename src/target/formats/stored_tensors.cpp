#include "target/formats/stored_tensors.h"

#include <algorithm>
#include <array>
#include <set>

#include "base/arithmetic.h"

namespace blockdraft {
namespace {

using at::Tensor;

constexpr std::string_view kWeight = "weight";
constexpr std::array kNamesOfCodes{"weight", "weight_packed", "qweight"};

/// "a.b." for "a.b.weight", and empty for a name with another end.
std::string module_of(const std::string& name) {
  return name.ends_with(".weight") ? name.substr(0, name.size() - kWeight.size()) : "";
}

/// Of a name within a module, which may also be that of a bias or of a tensor of an inner module.
bool is_part_of_weight(std::string_view name) { return name != "bias" && name.find('.') == std::string_view::npos; }

bool is_plain(const Tensor& tensor) { return tensor.is_floating_point() && tensor.element_size() > 1; }

/// How an engine would round activations and the KV cache. Here they are not rounded.
bool quantises_activations(std::string_view name) {
  constexpr std::array kEnds{".input_scale",      ".input_zero_point", ".input_global_scale",
                             ".activation_scale", ".output_scale",     ".output_zero_point",
                             ".kv_scale",         ".q_scale",          ".k_scale",
                             ".v_scale",          ".q_zero_point",     ".k_zero_point",
                             ".v_zero_point",     ".k_bias",           ".v_bias"};
  return std::ranges::any_of(kEnds, [&](const char* end) { return name.ends_with(end); });
}

}  // namespace

/// Takes the tensors of one quantised matrix. They go by their names within its module.
class StoredTensors::MatrixReader {
 public:
  MatrixReader(StoredTensors& stored, std::string module, at::IntArrayRef shape)
      : stored_(stored), module_(std::move(module)), rows_(shape[0]), columns_(shape[1]) {}

  StoredTensor read() {
    QuantisedMatrix matrix = has("qweight") ? read_awq_or_gptq() : read_by_rows();
    return {std::move(parts_), std::move(matrix)};
  }

 private:
  /// The layouts of FP8, compressed-tensors and ModelOpt.
  QuantisedMatrix read_by_rows() {
    QuantisedMatrix matrix{.codes = read_codes(has("weight_packed") ? "weight_packed" : "weight")};
    // Despite its name, "weight_scale_inv" multiplies too.
    const bool inverse = has("weight_scale_inv") || (!has("weight_scale") && method() == Quantisation::kFp8);
    const char* name = inverse ? "weight_scale_inv" : "weight_scale";
    const Tensor scales =
        take(name, {at::kFloat, at::kHalf, at::kBFloat16, at::kDouble, at::kFloat8_e4m3fn, at::kByte});
    matrix.scales = scales.dim() < 2 ? scales.view({scales.numel(), 1}) : scales;
    matrix.block = block_of(name, matrix.scales);

    if (method() == Quantisation::kModelOpt && has_two_levels(matrix)) matrix.factor = take_number("weight_scale_2");
    if (method() != Quantisation::kCompressedTensors) return matrix;
    if (has_two_levels(matrix)) matrix.factor = 1 / take_number("weight_global_scale");
    if (has("weight_zero_point") || stored_.quantisation_.has_zeros) matrix.zeros = read_zero_points(matrix);
    if (has("weight_g_idx")) matrix.groups = read_groups("weight_g_idx", matrix.scales);
    if (has("weight_shape")) take("weight_shape", {at::kLong, at::kInt});
    return matrix;
  }

  /// Both store the transpose. GPTQ packs it along the inputs, AWQ along the outputs.
  QuantisedMatrix read_awq_or_gptq() {
    const bool awq = method() == Quantisation::kAwq;
    require(awq || method() == Quantisation::kGptq, stored_.origin_, " holds ", stored_name("qweight"),
            ", but its config.json has no \"quantization_config\" that says whether that is AWQ or GPTQ.");
    const Tensor words = take_transposed("qweight", {at::kInt});
    QuantisedMatrix matrix{.codes = awq ? Codes{words, Codes::kAwq, 4, 0} : packed_integers(words),
                           .scales = take_transposed("scales", {at::kFloat, at::kHalf, at::kBFloat16})};
    require_size("qweight", matrix.codes, rows_, columns_, /*transposed=*/true);
    matrix.block = block_of("scales", matrix.scales);
    matrix.zeros = {take_transposed("qzeros", {at::kInt}), matrix.codes.packing, matrix.codes.bits, 0};
    require_size("qzeros", matrix.zeros, rows_, matrix.scales.size(1), /*transposed=*/true);
    if (stored_.quantisation_.zeros_less_one) {
      // GPTQModel subtracts from whole words, so a zero point of 0 borrows from its neighbour.
      const int64_t ones = int64_t{0xffffffff} / ((1 << matrix.codes.bits) - 1);
      matrix.zeros.words = matrix.zeros.words.to(at::kLong).add_(ones).to(at::kInt);
    }
    if (has("g_idx")) matrix.groups = read_groups("g_idx", matrix.scales);
    return matrix;
  }

  Codes read_codes(const std::string& name) {
    const Tensor words = take(name, {at::kFloat8_e4m3fn, at::kChar, at::kByte, at::kInt});
    Codes codes{words};
    if (words.scalar_type() == at::kByte) codes = {words, Codes::kFloats4Bit, 4};
    if (words.scalar_type() == at::kInt) {
      codes = packed_integers(words);
      codes.offset = 1 << (codes.bits - 1);
    }
    require(method() != Quantisation::kFp8 || words.scalar_type() == at::kFloat8_e4m3fn, stored_.origin_, ": ",
            stored_name(name), " holds ", words.scalar_type(), " values, and config.json names no such quantisation.");
    require_size(name, codes, rows_, columns_);
    return codes;
  }

  /// A model may mix widths, so the length of a row tells which this is.
  Codes packed_integers(const Tensor& words) const {
    for (const int64_t bits : {8, 2}) {
      if (words.dim() == 2 && words.size(1) == ceil_div(columns_ * bits, 32)) return {words, Codes::kIntegers, bits};
    }
    return {words, Codes::kIntegers, 4};
  }

  /// Earlier releases of compressed-tensors did not pack them.
  Codes read_zero_points(const QuantisedMatrix& matrix) {
    const Tensor words = take("weight_zero_point", {at::kInt, at::kChar, at::kFloat8_e4m3fn});
    Codes zeros{words.dim() < 2 ? words.view({words.numel(), 1}) : words};
    if (words.scalar_type() == at::kInt && matrix.codes.packing == Codes::kIntegers) {
      zeros = {zeros.words, Codes::kIntegers, matrix.codes.bits, 0, matrix.codes.offset};
    }
    require_size("weight_zero_point", zeros, matrix.scales.size(0), matrix.scales.size(1));
    return zeros;
  }

  Tensor read_groups(const std::string& name, const Tensor& scales) {
    const Tensor groups = take(name, {at::kInt, at::kLong});
    stored_.require_shape(module_ + name, groups, {columns_});
    require(groups.min().item<int64_t>() >= 0 && groups.max().item<int64_t>() < scales.size(1), stored_.origin_, ": ",
            stored_name(name), " names groups that have no scale. Download or copy the model again.");
    return groups;
  }

  /// The one among the config's blocks that gives so many scales.
  ScaleBlock block_of(const std::string& name, const Tensor& scales) const {
    std::vector<ScaleBlock> blocks = stored_.quantisation_.blocks;
    blocks.insert(blocks.end(), {{rows_, columns_}, {1, columns_}});
    std::set<ScaleBlock> fitting;
    for (const ScaleBlock& stated : blocks) {
      const ScaleBlock block{std::min(stated.rows, rows_), std::min(stated.columns, columns_)};
      const std::array counts{ceil_div(rows_, block.rows), ceil_div(columns_, block.columns)};
      if (scales.sizes() == at::IntArrayRef(counts)) fitting.insert(block);
    }
    require(fitting.size() == 1, stored_.origin_, ": ", stored_name(name), " has ", scales.sizes(),
            " scales for a matrix of [", rows_, ", ", columns_, "], which fits ", fitting.empty() ? "none" : "several",
            " of the group sizes in config.json. Check that the two belong together.");
    return *fitting.begin();
  }

  /// NVFP4's scales are in FP8, and have a scale of their own.
  static bool has_two_levels(const QuantisedMatrix& matrix) {
    return matrix.codes.packing == Codes::kFloats4Bit && matrix.scales.scalar_type() != at::kByte;
  }

  void require_size(const std::string& name, const Codes& codes, int64_t rows, int64_t columns,
                    bool transposed = false) const {
    std::array shape{rows, columns};
    shape[codes.dim] = ceil_div(shape[codes.dim], codes.per_word());
    if (transposed) std::ranges::reverse(shape);
    stored_.require_shape(module_ + name, transposed ? codes.words.t() : codes.words, shape);
  }

  Tensor take(const std::string& name, std::initializer_list<at::ScalarType> dtypes) {
    Tensor tensor = parts_.emplace_back(stored_.remove(module_ + name));
    require(std::ranges::count(dtypes, tensor.scalar_type()) > 0 && tensor.dim() <= 2, stored_.origin_, ": ",
            stored_name(name), " holds ", tensor.sizes(), " ", tensor.scalar_type(),
            " values, and such quantisation is not implemented.");
    return tensor;
  }

  Tensor take_transposed(const std::string& name, std::initializer_list<at::ScalarType> dtypes) {
    return take(name, dtypes).t();
  }

  double take_number(const std::string& name) {
    const Tensor number = take(name, {at::kFloat, at::kHalf, at::kBFloat16, at::kDouble});
    require(number.numel() == 1 && std::isnormal(number.item<double>()), stored_.origin_, ": ", stored_name(name),
            " must be one finite number other than 0. Quantise the model again.");
    return number.item<double>();
  }

  bool has(const std::string& name) const { return stored_.tensors_.contains(module_ + name); }
  std::string stored_name(const std::string& name) const { return stored_.stored_name(module_ + name); }
  Quantisation::Method method() const { return stored_.quantisation_.method; }

  StoredTensors& stored_;
  std::string module_;
  int64_t rows_;
  int64_t columns_;
  std::vector<Tensor> parts_;
};

void StoredTensor::copy_to(const Tensor& out) const {
  if (matrix) {
    matrix->dequantise_into(out);
  } else {
    out.copy_(parts[0].dtype() == out.dtype() ? parts[0] : parts[0].to(out.device()));
  }
}

bool holds_weight(const NamedTensors& tensors, const std::string& name) {
  const std::string module = module_of(name);
  if (module.empty()) return tensors.contains(name);
  return std::ranges::any_of(kNamesOfCodes, [&](const char* codes) { return tensors.contains(module + codes); });
}

NamedTensors extract_weight(NamedTensors& tensors, const std::string& name) {
  NamedTensors parts;
  const std::string module = module_of(name);
  if (module.empty()) return parts;
  for (auto next = tensors.lower_bound(module); next != tensors.end() && next->first.starts_with(module);) {
    const auto part = next++;
    if (!is_part_of_weight(part->first.substr(module.size()))) continue;
    parts[part->first.substr(module.size())] = part->second;
    tensors.erase(part);
  }
  return parts;
}

StoredTensors::StoredTensors(NamedTensors tensors, Quantisation quantisation, std::string origin, std::string prefix)
    : tensors_(std::move(tensors)),
      quantisation_(std::move(quantisation)),
      origin_(std::move(origin)),
      prefix_(std::move(prefix)) {}

StoredTensor StoredTensors::take(const std::string& name, at::IntArrayRef shape) {
  const bool is_quantised = tensors_.contains(name) ? !is_plain(tensors_.at(name)) : holds_weight(tensors_, name);
  if (is_quantised && shape.size() == 2 && !module_of(name).empty()) {
    return MatrixReader(*this, module_of(name), shape).read();
  }
  const Tensor tensor = remove(name);
  require(is_plain(tensor), origin_, ": ", stored_name(name), " holds ", tensor.scalar_type(),
          " values, and quantisation is implemented only for the matrices of linear layers and embeddings.");
  require_shape(name, tensor, shape);
  return {.parts = {tensor}};
}

std::optional<std::string> StoredTensors::leftover() const {
  for (const auto& [name, tensor] : tensors_) {
    if (quantisation_.is_stated && quantises_activations(name)) continue;
    // AutoGPTQ gave every layer a bias, of zeros where the model has none.
    if (quantisation_.method == Quantisation::kGptq && name.ends_with(".bias") && is_plain(tensor) &&
        !tensor.any().item<bool>()) {
      continue;
    }
    return stored_name(name);
  }
  return {};
}

std::string StoredTensors::stored_name(const std::string& name) const {
  return name.starts_with("lm_head.") ? name : prefix_ + name;
}

Tensor StoredTensors::remove(const std::string& name) {
  const auto entry = tensors_.extract(name);
  require(!entry.empty(), origin_, " lacks the tensor ", stored_name(name),
          ". Check that its weights are complete and belong to its config.json.");
  return entry.mapped();
}

void StoredTensors::require_shape(const std::string& name, const Tensor& tensor, at::IntArrayRef shape) const {
  require(tensor.sizes() == shape, origin_, ": ", stored_name(name), " has the shape ", tensor.sizes(),
          ", but config.json implies ", shape, ".");
}

}  // namespace blockdraft
