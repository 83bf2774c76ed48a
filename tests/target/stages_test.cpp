// A target that is cut between layers.
#include "base/safetensors.h"
#include "support/backends.h"
#include "support/folder.h"
#include "target/target.h"

namespace blockdraft::testing {
namespace {

constexpr const char* kHybrid = R"({"model_type": "qwen3_5_text", "vocab_size": 50, "num_hidden_layers": 4,
    "hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16,
    "full_attention_interval": 2, "linear_num_key_heads": 1, "linear_num_value_heads": 2, "linear_key_head_dim": 8,
    "linear_value_head_dim": 8})";

void write_random_model(const Path& folder) {
  write_atomically(folder / "config.json", kHybrid);
  const TargetConfig config = TargetConfig::read(folder);
  Inventory inventory;
  read_vocabulary(inventory, config, /*tied=*/false);
  for (int64_t layer = 0; layer < config.layers; ++layer) read_layer(inventory, config, layer);
  read_final_norm(inventory, config);
  const ops::SharedBackend backend = cpu_fp32();
  RandomWeights random(*backend, 1);
  NamedTensors tensors;
  for (const auto& [spec, storage] : inventory.entries()) tensors[spec.name] = random.tensor(spec);
  write_safetensors(folder / "model.safetensors", tensors);
}

TEST(TargetStages, GiveTheWholeTargetsBitsWhereverTheCutIs) {
  const TemporaryFolder temporary;
  const Path folder = temporary / "";
  const ops::SharedBackend backend = cpu_fp32();
  write_random_model(folder);
  const Tensor tokens = at::arange(20, at::kInt);
  const ops::Packing packing = ops::packing_of({13, 7}, at::kCPU);
  const TargetOutput whole = Target::load(folder, backend).forward(tokens, packing, {{0, 2, 3}, true});

  for (const int64_t cut : {1, 2, 3}) {
    const Target first = Target::load_stage(folder, backend, {0, cut});
    const Target second = Target::load_stage(folder, backend, {cut, 4});
    const OutputRequest request{{0, 2, 3}, true, at::zeros_like(whole.taps)};
    PackedMixer mixer(*backend, packing);
    Residual stream = first.embed(tokens);
    EXPECT_FALSE(first.forward_layers({0, cut}, stream, packing.positions, mixer, request).final_hidden.defined());
    const TargetOutput output = second.forward_layers({cut, 4}, stream, packing.positions, mixer, request);
    EXPECT_TRUE(output.taps.equal(whole.taps)) << cut;
    EXPECT_TRUE(output.final_hidden.equal(whole.final_hidden)) << cut;
    EXPECT_THROW(second.forward_layers({0, 4}, stream, packing.positions, mixer, request), c10::Error);
  }
}

}  // namespace
}  // namespace blockdraft::testing
