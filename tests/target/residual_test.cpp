// On Hopper, a pass over many tokens adds to the residual stream in its GEMMs, and a smaller one in its norms.
#include "generate/small_models.h"

namespace blockdraft::testing {
namespace {

constexpr int64_t kTokens = 1024;
constexpr int64_t kRowTokens = 64;

class ResidualKernel : public KernelTest {
 protected:
  ops::Packing rows_of(int64_t tokens) const {
    return ops::packing_of(std::vector(tokens / kRowTokens, kRowTokens), device);
  }

  /// [tokens, 3 H]: both layers' taps, and the final states.
  Tensor states(const Target& target, const Tensor& tokens) const {
    const TargetOutput output = target.forward(tokens, rows_of(tokens.size(0)), {.taps = {0, 1}, .final_hidden = true});
    return at::cat({output.taps, output.final_hidden}, 1);
  }
};

TEST_F(ResidualKernel, RowsGiveTheSameStatesInALargePassAndInASmallOne) {
  const Tensor tokens = at::tensor(random_tokens(kTokens)).to(device);
  // Qwen3.5's mixture has an MLP whose result is gated, and Gemma norms each result, so neither may add it at once.
  for (const char* family : {"qwen3", "qwen3_5_moe_text", "gemma4_text"}) {
    const Target target = Target::random(target_config(family), {{fused, {0, 1}}, {fused, {1, 2}}}, 0);
    EXPECT_LT(relative_error(states(target, tokens).narrow(0, 0, kRowTokens),
                             states(target, tokens.narrow(0, 0, kRowTokens))),
              2 * kBf16Tolerance)
        << family;
  }
}

TEST_F(ResidualKernel, OnlyALargePassOnHopperLeavesNothingForTheNorm) {
  const TargetConfig config = target_config("qwen3");
  const auto leaves_update = [&](const ops::SharedBackend& backend, int64_t tokens) {
    const Target target = Target::random(config, backend, 0, /*layers=*/1);
    const ops::Packing packing = rows_of(tokens);
    PackedMixer mixer(*backend, packing);
    Residual stream = target.embed(at::tensor(random_tokens(tokens)).to(device));
    target.stages().front().forward(1, stream, packing.positions, mixer, {});
    return stream.update.defined();
  };
  EXPECT_NE(leaves_update(fused, kTokens), fused->may_use_hopper());
  EXPECT_TRUE(leaves_update(fused, kRowTokens));
  EXPECT_TRUE(leaves_update(portable, kTokens));
}

}  // namespace
}  // namespace blockdraft::testing
