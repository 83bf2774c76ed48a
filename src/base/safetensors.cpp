#include "base/safetensors.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <memory>
#include <set>
#include <vector>

#include <ATen/ops/from_blob.h>

#include "base/arithmetic.h"
#include "base/checksum.h"
#include "base/json.h"

namespace blockdraft {
namespace {

using Dtype = std::pair<std::string_view, at::ScalarType>;
constexpr auto kDtypes = std::to_array<Dtype>({{"F64", at::kDouble},
                                               {"F32", at::kFloat},
                                               {"F16", at::kHalf},
                                               {"BF16", at::kBFloat16},
                                               {"F8_E4M3", at::kFloat8_e4m3fn},
                                               {"I64", at::kLong},
                                               {"I32", at::kInt},
                                               {"I16", at::kShort},
                                               {"I8", at::kChar},
                                               {"U8", at::kByte},
                                               {"BOOL", at::kBool}});
constexpr uint64_t kMaxHeaderBytes = 100'000'000;  // the format's own limit
constexpr const char* kMetadataKey = "__metadata__";

at::Tensor view_tensor(const std::shared_ptr<MappedFile>& file, Bytes data, const Config& entry) {
  const auto dtype_name = entry.get<std::string>("dtype");
  const auto* dtype = std::ranges::find(kDtypes, dtype_name, &Dtype::first);
  require(dtype != kDtypes.end(), entry.origin(), " has the unsupported dtype ", dtype_name, ".");
  const auto shape = entry.get<std::vector<int64_t>>("shape");
  const auto [begin, end] = entry.get<std::array<uint64_t, 2>>("data_offsets");
  require(begin <= end && end <= data.size(), entry.origin(),
          " lies past the end of the file, which is cut off. Download or copy it again.");

  const auto element_size = static_cast<int64_t>(c10::elementSize(dtype->second));
  int64_t extent = element_size;  // as if no dimension were empty, so that strides cannot overflow either
  for (const int64_t size : shape) {
    require(size >= 0 && !__builtin_mul_overflow(extent, std::max<int64_t>(size, 1), &extent), entry.origin(),
            " has an impossible shape.");
  }
  const uint64_t size = std::ranges::count(shape, 0) > 0 ? 0 : extent;
  require(size == end - begin, entry.origin(), " has ", end - begin, " bytes, but its shape needs ", size, ".");

  auto* address = const_cast<std::byte*>(data.data() + begin);
  at::Tensor view = at::from_blob(address, shape, [file](void*) {}, at::dtype(dtype->second));
  if (reinterpret_cast<uintptr_t>(address) % element_size == 0) return view;
  at::Tensor aligned = view.new_empty(shape);
  std::copy_n(address, size, static_cast<std::byte*>(aligned.data_ptr()));
  return aligned;
}

}  // namespace

TensorFile read_safetensors(const Path& path) {
  const auto file = std::make_shared<MappedFile>(path);
  uint64_t header_size = 0;
  require(file->bytes().size() >= sizeof header_size, path.string(), " is cut off. Download or copy it again.");
  std::memcpy(&header_size, file->bytes().data(), sizeof header_size);
  require(header_size <= std::min(kMaxHeaderBytes, file->bytes().size() - sizeof header_size), path.string(),
          " is cut off or is not a safetensors file. Download or copy it again.");
  const Config header(parse_json(file->text().substr(sizeof header_size, header_size), path.string()), path.string());
  const Bytes data = file->bytes().subspan(sizeof header_size + header_size);

  TensorFile contents{.metadata = header.get<Metadata>(kMetadataKey, {})};
  for (const auto& entry : header.values().items()) {
    if (entry.key() != kMetadataKey)
      contents.tensors[entry.key()] = view_tensor(file, data, header.section(entry.key()));
  }
  return contents;
}

NamedTensors read_model_tensors(const Path& folder) {
  if (std::filesystem::exists(folder / "model.safetensors"))
    return read_safetensors(folder / "model.safetensors").tensors;
  const Path index = folder / "model.safetensors.index.json";
  require(std::filesystem::exists(index), folder.string(),
          " has neither model.safetensors nor model.safetensors.index.json. Other weight formats are not read.");

  std::set<std::string> shards;
  for (const auto& [name, shard] : Config::read(index).get<Metadata>("weight_map")) shards.insert(shard);
  NamedTensors tensors;
  for (const std::string& shard : shards) {
    require(std::filesystem::exists(folder / shard), "The shard ", shard, " is missing from ", folder.string(),
            ". Download or copy it again.");
    tensors.merge(read_safetensors(folder / shard).tensors);
  }
  return tensors;
}

std::string model_fingerprint(const Path& folder) {
  constexpr size_t kFingerprintedBytes = 4096;
  uint64_t sum = 0;
  for (const auto& [name, tensor] : read_model_tensors(folder)) {
    const Bytes bytes = bytes_of(tensor);
    sum =
        checksum(bytes.first(std::min(bytes.size(), kFingerprintedBytes)), checksum(concat(name, tensor.sizes()), sum));
  }
  return concat(std::hex, sum);
}

void write_safetensors(const Path& path, const NamedTensors& tensors, const Metadata& metadata) {
  std::vector<std::pair<std::string, at::Tensor>> ordered;
  for (const auto& [name, tensor] : tensors) ordered.emplace_back(name, tensor.cpu().contiguous());
  // Widest elements first keeps every tensor aligned with no gaps.
  std::ranges::stable_sort(ordered, std::greater{}, [](const auto& item) { return item.second.element_size(); });

  Json header{{kMetadataKey, metadata}};
  std::vector<Bytes> parts(2);
  uint64_t offset = 0;
  for (const auto& [name, tensor] : ordered) {
    const auto* dtype = std::ranges::find(kDtypes, tensor.scalar_type(), &Dtype::second);
    TORCH_CHECK(dtype != kDtypes.end(), "safetensors cannot hold ", tensor.scalar_type());
    header[name] = {
        {"dtype", dtype->first}, {"shape", tensor.sizes().vec()}, {"data_offsets", {offset, offset + tensor.nbytes()}}};
    offset += tensor.nbytes();
    parts.push_back(bytes_of(tensor));
  }
  std::string text = header.dump();
  text.resize(round_up(std::ssize(text), 8), ' ');
  const uint64_t header_size = text.size();
  parts[0] = std::as_bytes(std::span(&header_size, 1));
  parts[1] = std::as_bytes(std::span(text));
  write_atomically(path, parts);
}

Bytes bytes_of(const at::Tensor& tensor) {
  TORCH_CHECK(tensor.is_cpu() && tensor.is_contiguous());
  return {static_cast<const std::byte*>(tensor.const_data_ptr()), tensor.nbytes()};
}

}  // namespace blockdraft
