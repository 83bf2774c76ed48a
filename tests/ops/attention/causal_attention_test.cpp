#include "ops/attention/causal_attention.h"

#include <vector>

#include <ATen/CPUGeneratorImpl.h>

#include "ops/attention/resumed_attention.h"
#include "support/backends.h"

namespace blockdraft::testing {
namespace {

struct Shape {
  std::vector<int64_t> rows;
  int64_t heads, kv_heads, head_size;
  int64_t window = 0;
  bool sinks = false;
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
    const ops::AttentionPattern pattern{shape.window,
                                        shape.sinks ? at::linspace(0, 9, shape.heads).to(device) : at::Tensor()};
    const auto attend = [&](const ops::Backend& backend, std::optional<ops::AttentionAlgorithm> algorithm = {}) {
      const auto parts = qkv.to(backend.dtype()).split_with_sizes({shape.heads, shape.kv_heads, shape.kv_heads}, 1);
      return ops::causal_attention(backend, parts[0], parts[1], parts[2], packing, pattern, algorithm);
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
                             Shape{{3, 160}, 3, 1, 256}, Shape{{20, 280}, 2, 1, 64, /*window=*/70},
                             Shape{{5, 75}, 4, 2, 512}, Shape{{20, 140}, 4, 1, 64, /*window=*/30, /*sinks=*/true}}) {
    expect_matches_reference(shape);
  }
}

TEST_F(CausalAttentionKernel, QuantisesBlocksAsASeparatePassWould) {
  std::vector<Shape> shapes{
      {{1}, 2, 1, 128}, {{50, 21}, 6, 2, 128, /*window=*/30}, {{3, 40}, 3, 1, 256}, {{5, 14}, 4, 2, 512}};
  if (!small_shapes_only())
    shapes.insert(shapes.end(), {{{4096}, 32, 8, 128}, {{1301, 5, 742}, 32, 16, 256}, {{1301}, 32, 4, 512}});
  for (const Shape& shape : shapes) {
    const ops::Packing packing = ops::packing_of(shape.rows, device);
    const auto random = [&](int64_t heads) {
      return at::randn({packing.positions.size(0), heads, shape.head_size}, fused->tensor_options());
    };
    const at::Tensor q = random(shape.heads);
    const at::Tensor k = random(shape.kv_heads);
    const at::Tensor v = random(shape.kv_heads);
    for (const auto& backend : {portable, fused}) {
      for (const ops::AttentionAlgorithm algorithm : ops::own_algorithms(shape.head_size)) {
        const auto attend = [&](ops::Scaling scaling) {
          return ops::causal_attention(*backend, q, k, v, packing, {shape.window}, scaling, algorithm);
        };
        const ops::Operand expected =
            ops::quantise(*backend, attend(ops::Scaling::kNone).values, ops::Scaling::kBlocks);
        EXPECT_TRUE(same_codes_and_scales(attend(ops::Scaling::kBlocks).quantised, expected))
            << join(shape.rows) << " of " << shape.head_size << ", " << name_of(algorithm);
      }
    }
  }
}

TEST_F(CausalAttentionKernel, WritesBf16WhereAScaleSpansHeads) {
  for (const auto& [head_size, scaling] : {std::pair{64, ops::Scaling::kBlocks}, {128, ops::Scaling::kRows}}) {
    const at::Tensor x = at::randn({9, 2, head_size}, fused->tensor_options());
    const ops::Packing packing = ops::packing_of({9}, device);
    EXPECT_TRUE(ops::causal_attention(*fused, x, x, x, packing, {}, scaling)
                    .values.equal(ops::causal_attention(*fused, x, x, x, packing).flatten(1)));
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
  if (small_shapes_only()) GTEST_SKIP() << "needs a GPU and large shapes";
  for (const int64_t head_size : {64, 128, 256, 512}) expect_matches_reference({{1301, 5, 742}, 18, 6, head_size});
  for (const int64_t window : {1, 128, 1000}) expect_matches_reference({{1301, 5, 742}, 18, 6, 128, window});
  expect_matches_reference({{1301, 5, 742}, 64, 8, 64, /*window=*/128, /*sinks=*/true});
}

using ResumedAttentionKernel = KernelTest;

TEST_F(ResumedAttentionKernel, TheEndsOfRowsAttendAsInTheWholeRows) {
  using Lengths = std::vector<int64_t>;
  for (const auto& [wholes, ends, size] : {std::tuple<Lengths, Lengths, int64_t>{{200}, {70}, 64},
                                           {{65}, {1}, 64},
                                           {{130, 9, 64}, {3, 9, 1}, 64},
                                           {{50, 9}, {3, 9}, 512}}) {
    const ops::Packing whole_rows = ops::packing_of(wholes, device);
    const auto random = [&, size = size](int64_t heads) {
      return at::randn({whole_rows.positions.size(0), heads, size}, fused->tensor_options());
    };
    const at::Tensor q = random(4);
    const ops::KeyValues context{random(2), random(2)};
    const auto ends_of = [&, &ends = ends](const at::Tensor& tokens) {
      std::vector<at::Tensor> parts;
      for (const ops::RowSpan& row : ops::rows_on_host(whole_rows))
        parts.push_back(row.of(tokens).slice(0, -ends[row.index]));
      return at::cat(parts);
    };
    for (const ops::AttentionPattern& pattern : {ops::AttentionPattern{}, {40, at::arange(4.0).to(device)}}) {
      const at::Tensor expected =
          ends_of(ops::causal_attention(*reference, q.to(at::kFloat), context.keys.to(at::kFloat),
                                        context.values.to(at::kFloat), whole_rows, pattern));
      for (const ops::SharedBackend& backend : {fused, portable}) {
        const at::Tensor out =
            ops::resumed_attention(*backend, ends_of(q), ops::packing_of(ends, device), context, whole_rows, pattern);
        EXPECT_LT(relative_error(out, expected), kBf16Tolerance) << join(wholes) << ", window " << pattern.window;
      }
    }
    if (wholes.size() == 1) {
      EXPECT_EQ(fused->paths().at("resumed_attention"), "fused");
    }
  }
}

}  // namespace
}  // namespace blockdraft::testing
