#include "ops/decode/cached_attention.h"

#include "support/backends.h"
#include "support/trees.h"

namespace blockdraft::testing {
namespace {

using at::Tensor;

struct Case {
  int64_t heads;
  int64_t kv_heads;
  int64_t size;
  int64_t width;
  std::vector<int32_t> lengths;
  ops::Visibility visibility{.causal = true};
  bool sinks = false;

  std::string name() const {
    return concat(heads, "/", kv_heads, " x ", size, ", width ", width, ", lengths ", join(lengths), ", window ",
                  visibility.window, ", causal ", visibility.causal);
  }
};

std::vector<Case> small_cases() {
  return {{9, 3, 64, 1, {0, 1, 63, 64, 65, 200}},
          {4, 1, 128, 16, {0, 49, 130}},
          {6, 1, 256, 13, {121}},
          {2, 2, 64, 70, {60}},
          {1, 1, 64, 1, std::vector<int32_t>(20, 150)},
          {16, 4, 128, 1, {0, 64, 140}, {.window = 100, .causal = true}, /*sinks=*/true},
          {4, 2, 64, 8, {3, 31, 200}, {.window = 32, .causal = true}},
          {4, 2, 64, 32, {0, 100}, {.window = 5}},
          {4, 2, 64, 24, {0, 62, 130}, {.window = 2, .causal = true}},
          {2, 1, 128, 16, {56}, {}},
          {4, 1, 512, 11, {0, 27, 100}},
          {8, 1, 64, 3, {0, 200}, {.window = 70, .causal = true}, /*sinks=*/true}};
}

std::vector<Case> large_cases() {
  return {{32, 8, 128, 1, {9000}},
          {32, 8, 128, 64, {1500}},
          {24, 4, 256, 64, {4097}},
          {24, 4, 256, 1, std::vector<int32_t>(70, 300)},
          {32, 8, 128, 1, std::vector<int32_t>(40, 450)},
          {32, 4, 512, 16, {3000, 5}},
          {64, 8, 64, 1, std::vector<int32_t>(40, 700), {.window = 128, .causal = true}, /*sinks=*/true},
          {8, 2, 128, 1025, {77}}};
}

/// A layer in which all that no sequence owns is NaN.
struct Problem {
  Problem(const Case& shape, const at::TensorOptions& options)
      : step{places_with(shape.lengths, options.device(),
                         (std::ranges::max(shape.lengths) + shape.width) / ops::kPageTokens + 2),
             random_trees(std::ssize(shape.lengths), shape.width, options.device())} {
    at::manual_seed(1);
    const auto sequences = std::ssize(shape.lengths);
    const Tensor& table = step.places.page_table;
    whole = at::full({2, sequences + 1, shape.kv_heads, table.size(1) * ops::kPageTokens, shape.size}, NAN, options);
    for (int64_t i = 0; i < sequences; ++i) {
      whole.select(1, sequences - i).narrow(2, 0, shape.lengths[i] + shape.width).normal_();
    }
    const Tensor pages = whole.unflatten(3, {-1, ops::kPageTokens}).transpose(2, 3).flatten(1, 2);
    layer = at::empty(pages.sizes(), options).index_copy_(1, table.flatten().to(at::kLong), pages);
    queries = 2 * at::randn({sequences * shape.width, shape.heads, shape.size}, options);
    if (shape.sinks) sinks = 3 + at::randn({shape.heads}, options.dtype(at::kFloat));
  }

  Tensor expected(const ops::Visibility& visibility) const {
    return ops::cached_attention_reference(queries.to(at::kFloat), layer, step, visibility, sinks);
  }

  ops::Step step;
  Tensor whole;  // [2, sequences, kv heads, tokens, size]
  Tensor layer;  // the same in pages
  Tensor queries;
  Tensor sinks;
};

TEST(CachedAttention, ANodeAttendsAsTheLastTokenOfItsPathWould) {
  const Case shape{4, 2, 16, 20, {120}};
  const Problem problem(shape, at::kFloat);
  const Tensor out = problem.expected(shape.visibility);
  for (int64_t node = 0; node < shape.width; ++node) {
    const Tensor path = problem.step.tree.paths[0][node];
    const Tensor seen =
        problem.whole.select(1, 1).index_select(2, at::cat({at::arange(120), 120 + path.masked_select(path >= 0)}));
    const Tensor expected = at::scaled_dot_product_attention(problem.queries[node].unsqueeze(1), seen[0], seen[1], {},
                                                             0, false, {}, /*enable_gqa=*/true);
    EXPECT_LT(relative_error(out[node], expected.squeeze(1)), kFp32Tolerance) << node;
  }
}

TEST(CachedAttention, TheLoopOfTheCpuMatchesTheReference) {
  for (const Case& shape : small_cases()) {
    for (const auto& [dtype, tolerance] : {std::pair(at::kFloat, kFp32Tolerance), {at::kBFloat16, kBf16Tolerance}}) {
      const Problem problem(shape, dtype);
      const Tensor out =
          ops::cached_attention_on_cpu(problem.queries, problem.layer, problem.step, shape.visibility, problem.sinks);
      EXPECT_LT(relative_error(out, problem.expected(shape.visibility)), tolerance) << shape.name();
    }
  }
}

void expect_matches_reference(const ops::SharedBackend& fused, const std::vector<Case>& cases) {
  for (const Case& shape : cases) {
    const Problem problem(shape, fused->tensor_options());
    const Tensor out =
        ops::cached_attention(*fused, problem.queries, problem.layer, problem.step, shape.visibility, problem.sinks);
    EXPECT_LT(relative_error(out, problem.expected(shape.visibility)), kBf16Tolerance) << shape.name();
  }
  EXPECT_EQ(fused->paths().at("cached_attention"), "fused");
}

using CachedAttentionKernel = KernelTest;

TEST_F(CachedAttentionKernel, MatchesTheReference) { expect_matches_reference(fused, small_cases()); }

TEST_F(CachedAttentionKernel, MatchesTheReferenceAtFullSize) {
  if (small_shapes_only()) GTEST_SKIP() << "needs a GPU and large shapes";
  expect_matches_reference(fused, large_cases());
}

TEST_F(CachedAttentionKernel, StoresRowsAndKeepsPathsAsTheReferenceDoes) {
  const ops::Step step{places_with({0, 60, 100}, device, 3), random_trees(3, 40, device)};
  const Tensor rows = at::randn({120, 7, 64}, fused->tensor_options());
  const Tensor before = at::randn({2, 2, 12, 3, ops::kPageTokens, 64}, fused->tensor_options());
  const auto run = [&](const ops::Backend& backend) {
    Tensor cache = before.clone();
    ops::store_key_values(backend, cache[1], step.places, {rows.narrow(1, 1, 3), rows.narrow(1, 4, 3)});
    ops::keep_path(backend, cache, step.places, deepest_paths(step.tree));
    return cache;
  };
  EXPECT_TRUE(run(*fused).equal(run(*reference)));
}

TEST_F(CachedAttentionKernel, ReadsTokensAsTheReferenceDoes) {
  const ops::Places places = places_with({0, 63, 64, 191, 100}, device, 3);
  const Tensor layer = at::randn({2, 18, 5, ops::kPageTokens, 256}, fused->tensor_options());
  const ops::KeyValues read = ops::read_key_values(*fused, layer, places);
  const ops::KeyValues expected = ops::read_key_values(*reference, layer, places);
  EXPECT_TRUE(read.keys.equal(expected.keys));
  EXPECT_TRUE(read.values.equal(expected.values));
}

}  // namespace
}  // namespace blockdraft::testing
