#include "ops/attention/causal_attention.h"

#include <vector>

#include <ATen/CPUGeneratorImpl.h>

#include "support/backends.h"

namespace blockdraft::testing {
namespace {

struct Shape {
  std::vector<int64_t> rows;
  int64_t heads, kv_heads, head_size;
};

class CausalAttentionKernel : public KernelTest {
 protected:
  /// Slices of one projection, as a target has them. Scores grow along the tokens, so that peaks keep moving.
  void expect_matches_reference(const Shape& shape) const {
    SCOPED_TRACE(concat("rows ", join(shape.rows), "; ", shape.heads, "/", shape.kv_heads, " of ", shape.head_size));
    const ops::Packing packing = ops::packing_of(shape.rows, device);
    const int64_t tokens = packing.positions.size(0);
    const at::Tensor drawn =
        at::randn({tokens, shape.heads + 2 * shape.kv_heads, shape.head_size}, at::detail::createCPUGenerator(3));
    drawn.narrow(1, shape.heads, shape.kv_heads).mul_(at::linspace(0.5, 8, tokens).view({-1, 1, 1}));
    const at::Tensor qkv = drawn.to(fused->tensor_options());
    const auto attend = [&](const ops::Backend& backend, std::optional<ops::AttentionAlgorithm> algorithm = {}) {
      const auto parts = qkv.to(backend.dtype()).split_with_sizes({shape.heads, shape.kv_heads, shape.kv_heads}, 1);
      return ops::causal_attention(backend, parts[0], parts[1], parts[2], packing, algorithm);
    };
    const at::Tensor expected = attend(*reference);
    for (const auto& backend : {portable, fused}) {
      for (const ops::AttentionAlgorithm algorithm : ops::causal_algorithms(*backend, shape.head_size)) {
        EXPECT_LT(relative_error(attend(*backend, algorithm), expected), kBf16Tolerance)
            << name_of(algorithm) << ", Hopper: " << backend->may_use_hopper();
      }
      EXPECT_FALSE(backend->paths().at("causal_attention").starts_with("plain"));
    }
  }
};

TEST_F(CausalAttentionKernel, MatchesItsReference) {
  for (const Shape& shape : {Shape{{1}, 2, 1, 128}, Shape{{290, 0, 1, 30, 0}, 1, 1, 128}, Shape{{70, 131}, 6, 2, 64},
                             Shape{{3, 160}, 3, 1, 256}}) {
    expect_matches_reference(shape);
  }
}

TEST_F(CausalAttentionKernel, IsTunedOnceForSimilarPackingsAndNotForFewTokens) {
  const auto choices_after = [&](const std::vector<int64_t>& rows) {
    const ops::Packing packing = ops::packing_of(rows, device);
    const at::Tensor same = at::ones({packing.positions.size(0), 1, 64}, portable->tensor_options());
    EXPECT_LT(relative_error(ops::causal_attention(*portable, same, same, same, packing), same), kBf16Tolerance);
    return portable->tuner()->choices().size();
  };
  EXPECT_EQ(choices_after({200}), 0);
  EXPECT_EQ(choices_after({1000, 24, 0, 0}), 1);
  EXPECT_EQ(choices_after({500, 500, 24}), 1);
}

TEST_F(CausalAttentionKernel, MatchesItsReferenceOnLongRows) {
  if (kernels_are_emulated()) GTEST_SKIP() << "needs a GPU";
  for (const int64_t head_size : {64, 128, 256}) expect_matches_reference({{1301, 5, 742}, 18, 6, head_size});
}

}  // namespace
}  // namespace blockdraft::testing
