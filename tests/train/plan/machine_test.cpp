#include "train/plan/machine.h"

#include "support/backends.h"
#include "support/folder.h"

namespace blockdraft::testing {
namespace {

Card assumed(const std::string& name) { return Machine(name).card({at::kCUDA, 0}); }

TEST(Machine, KnowsCardsByTheWordsOfTheirNames) {
  for (const auto& [name, known] : {std::pair("NVIDIA H100 80GB HBM3", "H100"),
                                    {"NVIDIA H100 PCIe", "H100-PCIe"},
                                    {"NVIDIA H100 NVL", "H100-NVL"},
                                    {"NVIDIA H200", "H200"},
                                    {"NVIDIA GH200 480GB", "GH200"},
                                    {"NVIDIA A100-SXM4-80GB", "A100"},
                                    {"NVIDIA A100-SXM4-40GB", "A100-40GB"},
                                    {"NVIDIA A100-PCIE-40GB", "A100-PCIe-40GB"},
                                    {"NVIDIA GeForce RTX 4090", "RTX-4090"},
                                    {"NVIDIA RTX PRO 6000 Blackwell Server Edition", "RTX-PRO-6000"}}) {
    const Card card = card_of({.name = name});
    EXPECT_EQ(card.flops, assumed(known).flops) << name;
    EXPECT_EQ(card.bytes_per_second, assumed(known).bytes_per_second) << name;
    EXPECT_EQ(card.link_bytes_per_second, assumed(known).link_bytes_per_second) << name;
  }
  const double by_size = card_of({.name = "Unknown", .multiprocessors = 18}).flops;
  for (const char* name :
       {"NVIDIA RTX A1000", "NVIDIA GeForce RTX 4090 Laptop GPU", "NVIDIA H100 80GB HBM3 MIG 1g.10gb"}) {
    EXPECT_EQ(card_of({.name = name, .multiprocessors = 18}).flops, by_size) << name;
  }
}

TEST(Machine, KeepsFp8BlocksWhereTheKernelMultipliesThem) {
  for (const char* name : {"L40S", "H100", "RTX-5090"}) EXPECT_TRUE(assumed(name).keeps_fp8_blocks) << name;
  for (const char* name : {"A100", "B200"}) EXPECT_FALSE(assumed(name).keeps_fp8_blocks) << name;
}

TEST(Machine, TakesEachRateThatHasBeenMeasured) {
  const TemporaryFolder cache;
  store_rates(cache.path(), {{kind_of(at::kCPU), {.flops = 1, .link_bytes_per_second = 2}}});
  store_rates(cache.path(), {{kind_of(at::kCPU), {.flops = 3}}, {"Another", {4, 5, 6}}});
  const Card card = Machine::measured(cache.path()).card(at::kCPU);
  EXPECT_EQ(card.flops, 3);
  EXPECT_EQ(card.link_bytes_per_second, 2);
  EXPECT_EQ(card.bytes_per_second, Machine().card(at::kCPU).bytes_per_second);
}

TEST(Machine, RefusesDamagedRatesUntilTheyAreMeasuredAgain) {
  const TemporaryFolder cache;
  for (const char* text : {"{", R"({"CPU": 1})", R"({"CPU": {"flops": "many"}})"}) {
    write_atomically(cache / "rates-v1.json", text);
    EXPECT_TRUE(refusal([&] { Machine::measured(cache.path()); }).ends_with("`blockdraft doctor` again.")) << text;
    store_rates(cache.path(), {{"Another", {.flops = 4}}});
    EXPECT_EQ(read_rates(cache.path()).at("Another").flops, 4);
  }
}

}  // namespace
}  // namespace blockdraft::testing
