#include "ops/causal_attention.h"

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
  void expect_matches_twin(const Shape& shape) const {
    SCOPED_TRACE(concat("rows ", join(shape.rows), "; ", shape.heads, "/", shape.kv_heads, " of ", shape.head_size));
    const ops::Packing packing = ops::packing_of(shape.rows, device);
    const int64_t tokens = packing.positions.size(0);
    const at::Tensor drawn =
        at::randn({tokens, shape.heads + 2 * shape.kv_heads, shape.head_size}, at::detail::createCPUGenerator(3));
    drawn.narrow(1, shape.heads, shape.kv_heads).mul_(at::linspace(0.5, 8, tokens).view({-1, 1, 1}));
    const at::Tensor qkv = drawn.to(fused->tensor_options());
    const auto attend = [&](const ops::Backend& backend) {
      const auto parts = qkv.to(backend.dtype()).split_with_sizes({shape.heads, shape.kv_heads, shape.kv_heads}, 1);
      return ops::causal_attention(backend, parts[0], parts[1], parts[2], packing);
    };
    const at::Tensor expected = attend(*twin);
    for (const auto& backend : {portable, fused}) {
      EXPECT_LT(relative_error(attend(*backend), expected), kBf16Tolerance) << "Hopper: " << backend->may_use_hopper();
      EXPECT_EQ(backend->paths().at("causal_attention"), "fused");
    }
  }
};

TEST_F(CausalAttentionKernel, MatchesItsTwin) {
  for (const Shape& shape : {Shape{{1}, 2, 1, 128}, Shape{{290, 0, 1, 30, 0}, 1, 1, 128}, Shape{{70, 131}, 6, 2, 64},
                             Shape{{3, 160}, 3, 1, 256}}) {
    expect_matches_twin(shape);
  }
}

TEST_F(CausalAttentionKernel, MatchesItsTwinOnLongRows) {
  if (kernels_are_emulated()) GTEST_SKIP() << "needs a GPU";
  for (const int64_t head_size : {64, 128, 256}) expect_matches_twin({{1301, 5, 742}, 18, 6, head_size});
}

}  // namespace
}  // namespace blockdraft::testing
