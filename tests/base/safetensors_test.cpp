#include "base/safetensors.h"

#include <ATen/ATen.h>

#include "support/backends.h"
#include "support/folder.h"

namespace blockdraft::testing {
namespace {

std::string with_header(const std::string& header, size_t data_bytes) {
  const uint64_t size = header.size();
  return std::string(reinterpret_cast<const char*>(&size), sizeof size) + header + std::string(data_bytes, '\0');
}

TEST(Safetensors, RoundTripsEveryWidth) {
  const TemporaryFolder folder;
  const NamedTensors tensors{{"bytes", at::arange(3, at::kByte)},
                             {"empty", at::zeros({0, 4})},
                             {"half", at::randn({3, 5}).to(at::kBFloat16).t()},
                             {"wide", at::arange(7, at::kLong)}};
  write_safetensors(folder / "file", tensors, {{"key", "value"}});
  const TensorFile file = read_safetensors(folder / "file");
  EXPECT_EQ(file.metadata.at("key"), "value");
  for (const auto& [name, tensor] : tensors) EXPECT_TRUE(file.tensors.at(name).equal(tensor)) << name;
}

TEST(Safetensors, RefusesAFileCutAnywhere) {
  const TemporaryFolder folder;
  write_safetensors(folder / "file", {{"weight", at::ones({4, 4})}});
  for (auto size = std::filesystem::file_size(folder / "file"); size-- > 0;) {
    std::filesystem::resize_file(folder / "file", size);
    EXPECT_NE(refusal([&] { read_safetensors(folder / "file"); }).find("cut off"), std::string::npos) << size;
  }
}

TEST(Safetensors, RefusesHeadersThatLie) {
  const TemporaryFolder folder;
  for (const char* entry :
       {R"({"dtype":"F32","shape":[3],"data_offsets":[0,8]})", R"({"dtype":"F32","shape":[-2],"data_offsets":[0,8]})",
        R"({"dtype":"F32","shape":[0,4611686018427387904,4],"data_offsets":[0,0]})",
        R"({"dtype":"F32","shape":[2],"data_offsets":[8,0]})", R"({"dtype":"F4","shape":[2],"data_offsets":[0,8]})",
        R"({"dtype":"F32"})", "7"}) {
    write_atomically(folder / "file", with_header(concat(R"({"weight":)", entry, "}"), 8));
    EXPECT_NE(refusal([&] { read_safetensors(folder / "file"); }).find("weight"), std::string::npos) << entry;
  }
}

}  // namespace
}  // namespace blockdraft::testing
