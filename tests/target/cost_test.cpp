#include "target/cost.h"

#include "support/backends.h"
#include "target/target.h"

namespace blockdraft::testing {
namespace {

TargetConfig parse(const char* json) { return TargetConfig::parse({Json::parse(json), "test"}); }

TEST(TargetCost, CountsThe27BsPublishedParameters) {
  const TargetConfig config = parse(R"({"model_type": "qwen3_5_text", "num_hidden_layers": 64, "hidden_size": 5120,
      "intermediate_size": 17408, "num_attention_heads": 24, "linear_num_value_heads": 48})");
  const TargetCost cost = target_cost(config, ops::Precision::kFp32, 64, 4096);
  EXPECT_EQ((cost.layer_bytes + cost.vocabulary_bytes) / 4 + config.hidden, 26'895'998'464);  // with the final norm
  EXPECT_NEAR(cost.gemm_flops / 4096, 48.7e9, 0.05e9);
  const auto bytes = [&](ops::Precision precision, int64_t layers) {
    return static_cast<double>(target_cost(config, precision, layers, 1).layer_bytes);
  };
  EXPECT_EQ(bytes(ops::Precision::kBf16, 32) * 2, bytes(ops::Precision::kBf16, 64));
  EXPECT_NEAR(bytes(ops::Precision::kFp8, 64) / bytes(ops::Precision::kBf16, 64), 0.5, 0.002);
}

TEST(TargetCost, ChargesOnlyTheChosenExperts) {
  const auto flops = [](const char* json) { return target_cost(parse(json), ops::Precision::kBf16, 1, 1).gemm_flops; };
  EXPECT_EQ(flops(R"({"model_type": "qwen3_moe", "num_experts_per_tok": 8})") -
                flops(R"({"model_type": "qwen3_moe", "num_experts_per_tok": 7})"),
            6 * 2048 * 768);
}

}  // namespace
}  // namespace blockdraft::testing
