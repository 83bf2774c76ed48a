#include "ops/attention/anchor_attention.h"

#include <algorithm>
#include <cmath>
#include <random>
#include <vector>

#include <ATen/CPUGeneratorImpl.h>
#include <c10/core/StreamGuard.h>

#include "base/graph.h"
#include "support/backends.h"

namespace blockdraft::testing {
namespace {

struct Shape {
  std::vector<int> rows;  // lengths
  int anchors = 0;
  int unused = 0;
  int block_size = 16;
  int heads = 4;
  int kv_heads = 1;
  int head_size = 64;
  ops::Visibility visibility;
};

std::string describe(const Shape& shape) {
  return concat("rows ", join(shape.rows), "; ", shape.anchors, "+", shape.unused, " blocks of ", shape.block_size,
                "; ", shape.heads, "/", shape.kv_heads, " heads of ", shape.head_size, "; window ",
                shape.visibility.window, shape.visibility.causal ? ", causal" : "");
}

const std::vector<Shape> kAwkwardShapes = {
    {{200}, 9, 0, 16, 4, 1, 128},
    {{150, 1, 70}, 13, 3, 16, 4, 2, 128, {40, true}},
    {{90, 140}, 11, 2, 7, 9, 3, 64},
    {{300}, 5, 0, 32, 8, 1, 64, {130, true}},
    {{33, 31, 32}, 70, 1, 2, 2, 2, 64, {32, false}},
    {{130}, 7, 0, 31, 5, 1, 128, {3, false}},
    {{70}, 3, 0, 32, 1, 1, 128, {2, true}},
    {{700}, 1, 0, 16, 4, 2, 128},
    {{420}, 24, 0, 16, 1, 1, 64, {300, false}},
    {{5}, 0, 2, 8, 2, 1, 64},
};

Shape random_shape(int seed) {
  std::mt19937 random(seed);
  const auto between = [&](int low, int high) { return low + static_cast<int>(random() % (high - low + 1)); };
  Shape shape{.rows = std::vector<int>(between(1, 3)), .anchors = between(1, 12), .unused = between(0, 2)};
  std::ranges::generate(shape.rows, [&] { return between(12, 160); });
  shape.block_size = between(2, 32);
  shape.kv_heads = between(1, 2);
  shape.heads = shape.kv_heads * between(1, 5);
  shape.head_size = 64 * between(1, 2);
  shape.visibility = {between(0, 1) * between(2, 150), between(0, 1) == 1};
  return shape;
}

/// The output, then the gradients of queries, block keys and values, and context keys and values.
using Results = std::array<at::Tensor, 6>;

/// Random inputs that bf16 holds exactly, on the CPU.
struct Problem {
  explicit Problem(const Shape& shape) {
    auto generator = at::detail::createCPUGenerator(7);
    std::vector<int> row_starts;
    for (const int length : shape.rows) row_starts.resize(row_starts.size() + length, row_starts.size());
    const auto tokens = static_cast<int64_t>(row_starts.size());
    row_starts.push_back(tokens);
    const at::Tensor drawn = std::get<0>(at::randperm(tokens, generator).slice(0, 0, shape.anchors).sort());
    const at::Tensor indices = at::constant_pad_nd(drawn, {0, shape.unused}, tokens);
    const auto random = [&](int64_t length, int64_t heads) {
      return at::randn({length, heads, shape.head_size}, generator).to(at::kBFloat16).to(at::kFloat);
    };
    const int64_t slots = indices.size(0) * shape.block_size;
    inputs = {2 * random(slots, shape.heads),
              {random(slots, shape.kv_heads), random(slots, shape.kv_heads)},
              {random(tokens, shape.kv_heads), random(tokens, shape.kv_heads)},
              {indices.to(at::kInt), at::tensor(row_starts).index_select(0, indices), shape.block_size},
              shape.visibility};
    grad_out = random(slots, shape.heads);
  }

  /// [slots, tokens + slots]
  at::Tensor visible() const {
    const auto& [indices, row_starts, block_size] = inputs.anchors;
    const at::Tensor slot = at::arange(inputs.queries.size(0)).unsqueeze(1);
    const at::Tensor block = slot.floor_divide(block_size);
    const at::Tensor token = at::arange(inputs.context.keys.size(0));
    at::Tensor context = (token >= row_starts.take(block)) & (token < indices.take(block));
    if (inputs.visibility.window > 0) {
      context &= indices.take(block) + slot % block_size - token < inputs.visibility.window;
    }
    at::Tensor own = block == block.t();
    if (inputs.visibility.causal) own &= slot >= slot.t();
    if (inputs.visibility.window > 0) own &= (slot - slot.t()).abs() < inputs.visibility.window;
    return at::cat({context, own}, 1);
  }

  /// One dense softmax in fp64, differentiated by autograd.
  Results reference() const {
    const auto leaf = [](const at::Tensor& x) { return x.to(at::kDouble).requires_grad_(); };
    const at::Tensor queries = leaf(inputs.queries);
    const ops::KeyValues block{leaf(inputs.block.keys), leaf(inputs.block.values)};
    const ops::KeyValues context{leaf(inputs.context.keys), leaf(inputs.context.values)};
    const auto joined = [&](const at::Tensor& first, const at::Tensor& second) {
      return at::cat({first, second}).repeat_interleave(queries.size(1) / first.size(1), 1).transpose(0, 1);
    };
    const at::Tensor scores = queries.transpose(0, 1).bmm(joined(context.keys, block.keys).mT());
    const at::Tensor weights = (scores / std::sqrt(queries.size(2))).masked_fill(~visible(), -INFINITY).softmax(-1);
    const at::Tensor out = weights.bmm(joined(context.values, block.values)).transpose(0, 1);
    out.backward(grad_out.to(at::kDouble));
    return {out.detach(),        queries.grad(),      block.keys.grad(),
            block.values.grad(), context.keys.grad(), context.values.grad()};
  }

  /// Runs the op on views with NaN all around them, and checks that it stays there.
  Results run(const ops::Backend& backend, float context_gradient = 0,
              std::optional<ops::AttentionAlgorithm> algorithm = {}) const {
    std::vector<std::pair<at::Tensor, int64_t>> buffers;
    const auto embed = [&](const at::Tensor& x, at::ScalarType dtype) {
      const at::Tensor buffer =
          at::full({x.size(0) + 2, x.size(1) + 1, x.size(2)}, NAN, backend.tensor_options().dtype(dtype));
      buffers.emplace_back(buffer, buffer.numel() - x.numel());
      return buffer.slice(0, 1, -1).slice(1, 1).copy_(x);
    };
    const auto in = [&](const at::Tensor& x) { return embed(x, backend.dtype()); };
    const auto written = [&](const at::Tensor& x) { return in(x).fill_(NAN); };
    const auto added_to = [&](const at::Tensor& x) { return embed(x, at::kFloat).fill_(context_gradient); };
    const ops::AttentionInputs placed{inputs.queries.to(backend.tensor_options()),
                                      {in(inputs.block.keys), in(inputs.block.values)},
                                      {in(inputs.context.keys), in(inputs.context.values)},
                                      {inputs.anchors.indices.to(backend.device()),
                                       inputs.anchors.row_starts.to(backend.device()), inputs.anchors.block_size},
                                      inputs.visibility};
    const ops::AttentionGradients gradients{written(inputs.queries),
                                            {written(inputs.block.keys), written(inputs.block.values)},
                                            {added_to(inputs.context.keys), added_to(inputs.context.values)}};
    const ops::Attended attended = ops::anchor_attention(backend, placed, algorithm);
    ops::anchor_attention_backward(backend, grad_out.to(backend.tensor_options()), placed, attended, gradients);
    for (const auto& [buffer, margin] : buffers) EXPECT_EQ(buffer.isnan().sum().item<int64_t>(), margin);
    return {attended.out,
            gradients.queries,
            gradients.block.keys,
            gradients.block.values,
            gradients.context.keys - context_gradient,
            gradients.context.values - context_gradient};
  }

  ops::AttentionInputs inputs;
  at::Tensor grad_out;
};

void expect_close(const Results& actual, const Results& expected, double tolerance) {
  const std::array names{"out", "queries", "block keys", "block values", "context keys", "context values"};
  for (size_t i = 0; i < names.size(); ++i) EXPECT_LT(relative_error(actual[i], expected[i]), tolerance) << names[i];
}

void expect_matches_reference(const ops::Backend& backend, const Shape& shape, double tolerance,
                              std::optional<ops::AttentionAlgorithm> algorithm = {}) {
  SCOPED_TRACE(describe(shape));
  const Problem problem(shape);
  expect_close(problem.run(backend, 0.25, algorithm), problem.reference(), tolerance);
}

void expect_no_leak_from_the_future(const ops::Backend& backend) {
  Problem problem({{40}, 2});
  problem.inputs.anchors.indices = at::tensor({10, 12});
  const at::Tensor before = problem.run(backend)[0];
  for (const at::Tensor& x : {problem.inputs.context.keys, problem.inputs.context.values}) x.slice(0, 10).mul_(-3);
  for (const at::Tensor& x : {problem.inputs.queries, problem.inputs.block.keys, problem.inputs.block.values}) {
    x.slice(0, 16).mul_(-3);
  }
  const at::Tensor after = problem.run(backend)[0];
  EXPECT_TRUE(after.slice(0, 0, 16).equal(before.slice(0, 0, 16)));
  EXPECT_FALSE(after.slice(0, 16).equal(before.slice(0, 16)));
}

void expect_rows_are_isolated(const ops::Backend& backend) {
  const Problem problem({{75, 90}, 12});
  const int64_t second_row = 16 * (problem.inputs.anchors.indices < 75).sum().item<int64_t>();
  const Results before = problem.run(backend);
  for (const at::Tensor& x : {problem.inputs.context.keys, problem.inputs.context.values}) x.slice(0, 0, 75).mul_(-3);
  const Results after = problem.run(backend);
  for (size_t i = 0; i < before.size(); ++i) {
    const int64_t first = i < 4 ? second_row : 75;
    EXPECT_TRUE(after[i].slice(0, first).equal(before[i].slice(0, first))) << i;
    EXPECT_FALSE(after[i].slice(0, 0, first).equal(before[i].slice(0, 0, first))) << i;
  }
}

TEST(AnchorAttention, MatchesADenseReference) {
  for (const Shape& shape : kAwkwardShapes) expect_matches_reference(*cpu_fp32(), shape, kFp32Tolerance);
  for (int seed = 0; seed < 10; ++seed) expect_matches_reference(*cpu_fp32(), random_shape(seed), kFp32Tolerance);
}

TEST(AnchorAttention, TakesAnyHeadSizeInBf16) {
  expect_matches_reference(*make_backend(at::kCPU, ops::Precision::kBf16), {{50, 20}, 6, 1, 5, 6, 2, 10, {9, true}},
                           kBf16Tolerance);
}

TEST(AnchorAttention, SeesNeitherItsAnchorNorAnotherBlock) { expect_no_leak_from_the_future(*cpu_fp32()); }

TEST(AnchorAttention, SeesNoOtherRow) { expect_rows_are_isolated(*cpu_fp32()); }

using AnchorAttentionKernel = KernelTest;

TEST_F(AnchorAttentionKernel, MatchesADenseReference) {
  for (const auto& backend : {portable, fused}) {
    SCOPED_TRACE(backend == portable ? "portable" : "fastest");
    for (const ops::AttentionAlgorithm algorithm : ops::own_algorithms(128)) {
      SCOPED_TRACE(name_of(algorithm));
      for (const Shape& shape : kAwkwardShapes) expect_matches_reference(*backend, shape, kBf16Tolerance, algorithm);
      for (int seed = 0; seed < (small_shapes_only() ? 3 : 10); ++seed) {
        expect_matches_reference(*backend, random_shape(seed), kBf16Tolerance, algorithm);
      }
    }
    EXPECT_EQ(backend->paths().at("anchor attention backward"), "fused");
    if (!fused->may_use_hopper()) break;
  }
}

TEST_F(AnchorAttentionKernel, IsTunedWithoutTouchingItsResults) {
  expect_matches_reference(*fused, {{1024}, 2, 0, 16, 1, 1, 64, {100, true}}, kBf16Tolerance);
  EXPECT_EQ(fused->tuner()->choices().size(), 1);
}

TEST_F(AnchorAttentionKernel, SeesNeitherItsAnchorNorAnotherBlock) { expect_no_leak_from_the_future(*fused); }

TEST_F(AnchorAttentionKernel, SeesNoOtherRow) { expect_rows_are_isolated(*fused); }

TEST_F(AnchorAttentionKernel, MatchesItsReferenceOnLongRowsWithTheSameBitsEveryTime) {
  if (small_shapes_only()) GTEST_SKIP() << "needs a GPU and large shapes";
  for (const Shape& shape :
       {Shape{{1500, 548}, 250, 6, 16, 8, 2, 128}, Shape{{2000}, 300, 0, 11, 9, 3, 64, {700, true}}}) {
    SCOPED_TRACE(describe(shape));
    const Problem problem(shape);
    const Results expected = problem.run(*reference);
    for (const auto& backend : {portable, fused}) {
      for (const ops::AttentionAlgorithm algorithm : ops::own_algorithms(shape.head_size)) {
        const Results first = problem.run(*backend, 0, algorithm);
        expect_close(first, expected, kBf16Tolerance);
        const Results second = problem.run(*backend, 0, algorithm);
        for (size_t i = 0; i < first.size(); ++i)
          EXPECT_TRUE(first[i].equal(second[i])) << name_of(algorithm) << ", " << i;
      }
    }
  }
}

TEST_F(AnchorAttentionKernel, LaunchesAGraphOnAnotherPacking) {
  if (kernels_are_emulated()) GTEST_SKIP() << "needs a GPU";
  const c10::StreamGuard guard(new_stream(device));
  const Problem captured({{400}, 30, 0, 16, 4, 2, 128, {150, true}});
  const Problem launched({{90, 10, 300}, 24, 6, 16, 4, 2, 128, {150, true}});
  const auto in = [&](const at::Tensor& x) { return x.to(fused->tensor_options()); };
  const auto pair = [&](const ops::KeyValues& x) { return ops::KeyValues{in(x.keys), in(x.values)}; };
  const ops::Anchors anchors{captured.inputs.anchors.indices.to(device), captured.inputs.anchors.row_starts.to(device),
                             16};
  const ops::AttentionInputs inputs{in(launched.inputs.queries), pair(launched.inputs.block),
                                    pair(launched.inputs.context), anchors, launched.inputs.visibility};
  const at::Tensor grad_out = in(launched.grad_out);
  const at::Tensor out = at::empty_like(grad_out);
  const at::Tensor context = at::stack({inputs.context.keys, inputs.context.values}).to(at::kFloat);
  const ops::AttentionGradients gradients{at::empty_like(out), pair(launched.inputs.block), {context[0], context[1]}};
  Graph graph([&](const Graph::Pause&) {
    const ops::Attended attended = ops::anchor_attention(*fused, inputs);
    out.copy_(attended.out);
    context.zero_();
    ops::anchor_attention_backward(*fused, grad_out, inputs, attended, gradients);
  });
  graph.run();
  graph.capture(new_graph_pool(device));
  anchors.indices.copy_(launched.inputs.anchors.indices);
  anchors.row_starts.copy_(launched.inputs.anchors.row_starts);
  graph.run();
  const Results actual{out, gradients.queries, gradients.block.keys, gradients.block.values, context[0], context[1]};
  const Results expected = launched.run(*fused);
  for (size_t i = 0; i < actual.size(); ++i) EXPECT_TRUE(actual[i].equal(expected[i])) << i;
}

}  // namespace
}  // namespace blockdraft::testing
