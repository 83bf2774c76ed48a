#include "ops/recurrent/gated_delta.h"

#include <numeric>

#include <ATen/ATen.h>

#include "base/random.h"
#include "ops/recurrent/resumed_delta.h"
#include "support/backends.h"

namespace blockdraft::testing {
namespace {

using at::Tensor;
using Lengths = std::vector<int64_t>;

/// Inputs that bf16 holds exactly, as columns of wider matrices.
struct Problem {
  Problem(const ops::DeltaShape& shape, const Lengths& lengths, at::Device device)
      : packing(ops::packing_of(lengths, device)) {
    const int64_t tokens = packing.positions.size(0);
    at::manual_seed(tokens);
    const auto normal = [&](at::IntArrayRef sizes) { return at::randn(sizes).to(device); };
    qkvz = normal({tokens, shape.channels() + shape.value_width()}).to(at::kBFloat16);
    ab = normal({tokens, 2 * shape.value_heads}).to(at::kBFloat16);
    weights = {.shape = shape,
               .conv = normal({shape.conv_taps, shape.channels()}) / 2,
               .decay_rate = normal({shape.value_heads}).exp(),
               .dt_bias = normal({shape.value_heads}) * 1.5 - 4,
               .gain = normal({shape.value_size}) / 4 + 1};
  }

  ops::DeltaInputs inputs(at::ScalarType dtype) const {
    const auto qkv_z = qkvz.to(dtype).split_with_sizes({weights.shape.channels(), weights.shape.value_width()}, 1);
    const auto a_b = ab.to(dtype).chunk(2, 1);
    return {.qkv = qkv_z[0], .z = qkv_z[1], .a = a_b[0], .b = a_b[1]};
  }

  /// The output, and the states with the rows in reverse order. Those of empty rows stay 7.
  std::pair<Tensor, Tensor> run(const ops::Backend& backend) const {
    const ops::DeltaShape& shape = weights.shape;
    const int64_t rows = packing.row_bounds.size(0) - 1;
    const ops::CarriedStates kept{
        at::full({rows, shape.value_heads, shape.key_size, shape.value_size}, 7, weights.gain.options()),
        at::arange(rows, packing.row_bounds.options()).flip(0)};
    return {ops::gated_delta(backend, inputs(backend.dtype()), weights, packing, kept), kept.states};
  }

  ops::Packing packing;
  Tensor qkvz;
  Tensor ab;
  ops::DeltaWeights weights;
};

/// The definition, a token at a time in fp64, for one row.
std::pair<Tensor, Tensor> recur(const Problem& problem) {
  const ops::DeltaWeights& weights = problem.weights;
  const ops::DeltaShape& shape = weights.shape;
  const ops::DeltaInputs inputs = problem.inputs(at::kDouble);
  const Tensor filters = weights.conv.t().unsqueeze(1).to(at::kDouble);
  const Tensor mixed =
      at::silu(at::conv1d(inputs.qkv.t(), filters, {}, 1, shape.conv_taps - 1, 1, shape.channels())).t();
  const auto unit = [&](const Tensor& keys) {
    const Tensor heads =
        keys.reshape({shape.key_heads, 1, -1}).repeat_interleave(shape.value_heads / shape.key_heads, 0);
    return heads / (heads.square().sum(2, true) + 1e-6).sqrt();
  };
  Tensor state = mixed.new_zeros({shape.value_heads, shape.key_size, shape.value_size});
  std::vector<Tensor> outputs;
  for (int64_t token = 0; token < inputs.qkv.size(0); ++token) {
    const auto qkv = mixed[token].split_with_sizes({shape.key_width(), shape.key_width(), shape.value_width()});
    const Tensor k = unit(qkv[1]);
    state = state * (-weights.decay_rate * at::softplus(inputs.a[token] + weights.dt_bias)).exp().view({-1, 1, 1});
    state += k.mT() * inputs.b[token].sigmoid().view({-1, 1, 1}) *
             (qkv[2].reshape({shape.value_heads, 1, -1}) - k.matmul(state));
    const Tensor out = unit(qkv[0]).matmul(state) / std::sqrt(shape.key_size);
    outputs.push_back((out / (out.square().mean(2, true) + weights.eps).sqrt() * weights.gain).flatten());
  }
  return {at::stack(outputs) * at::silu(inputs.z), state};
}

TEST(GatedDelta, ChunksEqualTheRecurrence) {
  for (const int64_t length : {1, 63, 64, 65, 150}) {
    const Problem problem({2, 6, 8, 12, 4}, {length}, at::kCPU);
    const auto [out, states] = problem.run(*cpu_fp32());
    const auto [expected_out, expected_state] = recur(problem);
    EXPECT_LT(relative_error(out, expected_out), kFp32Tolerance) << length;
    EXPECT_LT(relative_error(states[0], expected_state), kFp32Tolerance) << length;
  }
}

class GatedDeltaKernel : public KernelTest {
 protected:
  static ops::DeltaShape heads(int64_t keys, int64_t values) { return {keys, values, 128, 128, 4}; }

  void expect_matches_reference(const Problem& problem, double tolerance = kBf16Tolerance) {
    const auto [expected_out, expected_states] = problem.run(*reference);
    for (const ops::SharedBackend& backend : {fused, portable}) {
      SCOPED_TRACE(backend == fused ? "auto" : "portable");
      const auto [out, states] = problem.run(*backend);
      EXPECT_EQ(backend->paths().at("gated_delta"), "fused");
      for (const ops::RowSpan& row : ops::rows_on_host(problem.packing)) {
        const int64_t sequence = states.size(0) - 1 - row.index;
        EXPECT_LT(relative_error(row.of(out), row.of(expected_out)), tolerance) << row.begin << " to " << row.end;
        EXPECT_LT(relative_error(states[sequence], expected_states[sequence]), tolerance)
            << row.begin << " to " << row.end;
      }
      EXPECT_TRUE((states == 7).equal(expected_states == 7));
    }
  }
};

TEST_F(GatedDeltaKernel, LoneRows) {
  for (const int64_t length : {1, 63, 64, 65}) expect_matches_reference({heads(1, 1), {length}, device});
  expect_matches_reference({heads(1, 2), {small_shapes_only() ? 200 : 1000}, device});
}

TEST_F(GatedDeltaKernel, QuantisesAsASeparatePassWould) {
  const Problem problem(heads(1, 3), {20}, device);
  const Tensor out = problem.run(*fused).first;
  for (const ops::Scaling scaling : {ops::Scaling::kRows, ops::Scaling::kBlocks}) {
    const ops::Activation quantised =
        ops::gated_delta(*fused, problem.inputs(at::kBFloat16), problem.weights, problem.packing, {}, scaling);
    EXPECT_TRUE(same_codes_and_scales(quantised.quantised, ops::quantise(*fused, out, scaling)));
  }
}

TEST_F(GatedDeltaKernel, TokensAroundResumedRowsGiveZerosInEveryForm) {
  constexpr int64_t kBefore = 3;
  constexpr int64_t kAfter = 2;
  const Lengths lengths{small_shapes_only() ? 66 : 4086, 5};
  const ops::DeltaShape shape = small_shapes_only() ? heads(1, 3) : heads(16, 48);
  const Problem problem(shape, {kBefore, lengths[0], lengths[1], kAfter}, device);
  const Tensor expected = problem.run(*reference).first;
  expected.slice(0, 0, kBefore).zero_();
  expected.slice(0, -kAfter).zero_();
  const auto resume = [&](const ops::Backend& backend, ops::Scaling scaling) {
    const Tensor states = at::zeros({2, shape.value_heads, 128, 128}, device);
    const Tensor recent = at::zeros({2, 3, shape.channels()}, backend.tensor_options());
    return ops::resume_gated_delta(backend, problem.inputs(backend.dtype()), problem.weights,
                                   {lengths, {1, 0}, 4, device, kBefore, kAfter}, states, recent, scaling);
  };
  EXPECT_LT(relative_error(resume(*reference, ops::Scaling::kNone).values, expected), kFp32Tolerance);
  const Tensor out = resume(*fused, ops::Scaling::kNone).values;
  EXPECT_LT(relative_error(out, expected), kBf16Tolerance);
  EXPECT_TRUE(out.any(1).equal(expected.any(1)));
  for (const ops::Scaling scaling : {ops::Scaling::kRows, ops::Scaling::kBlocks}) {
    EXPECT_TRUE(same_codes_and_scales(resume(*fused, scaling).quantised, ops::quantise(*fused, out, scaling)));
  }
}

TEST_F(GatedDeltaKernel, RowsResumeFromTheirStates) {
  const Problem problem(heads(1, 2), {200}, device);
  const auto [expected_out, expected_states] = problem.run(*reference);
  const ops::DeltaInputs whole = problem.inputs(at::kBFloat16);
  for (const ops::SharedBackend& backend : {fused, portable}) {
    const Tensor states = at::zeros({3, 2, 128, 128}, device);
    const Tensor recent = at::zeros({3, 3, problem.weights.shape.channels()}, backend->tensor_options());
    std::array<std::vector<Tensor>, 2> outs;
    Lengths done{0, 0};
    for (const Lengths& lengths : {Lengths{70, 2}, Lengths{1, 61}, Lengths{129, 137}}) {
      const ops::DeltaInputs first = whole.narrow(done[0], lengths[0]);
      const ops::DeltaInputs second = whole.narrow(done[1], lengths[1]);
      const ops::DeltaInputs both{at::cat({first.qkv, second.qkv}), at::cat({first.z, second.z}),
                                  at::cat({first.a, second.a}), at::cat({first.b, second.b})};
      const auto parts =
          ops::resume_gated_delta(*backend, both, problem.weights, {lengths, {2, 0}, 4, device}, states, recent)
              .split_with_sizes(lengths);
      for (const int row : {0, 1}) {
        outs[row].push_back(parts[row]);
        done[row] += lengths[row];
      }
    }
    EXPECT_EQ(backend->paths().at("gated_delta"), "fused");
    for (const auto& parts : outs) EXPECT_LT(relative_error(at::cat(parts), expected_out), 2 * kBf16Tolerance);
    for (const int sequence : {0, 2}) EXPECT_LT(relative_error(states[sequence], expected_states[0]), kBf16Tolerance);
  }
}

TEST_F(GatedDeltaKernel, RowsThatShareChunks) {
  expect_matches_reference({heads(2, 6), {2, 0, 70, 56, 3, 0}, device}, 2 * kBf16Tolerance);
  expect_matches_reference({heads(1, 4), {31, 2, 20}, device}, 2 * kBf16Tolerance);
}

TEST_F(GatedDeltaKernel, MoreRowsThanBlocks) {
  Random random(1, Purpose::kWeights);
  Lengths lengths(40);
  for (int64_t& length : lengths) length = random.below(3) == 0 ? random.below(30) : 0;
  lengths.front() = lengths[32] = 9;
  expect_matches_reference({heads(1, 1), lengths, device}, 2 * kBf16Tolerance);
}

TEST_F(GatedDeltaKernel, DecaysFromNoneToTotal) {
  Problem problem(heads(1, 3), {100, 50}, device);
  problem.weights.dt_bias = at::tensor({-30.F, 0.F, 40.F}).to(device);
  expect_matches_reference(problem, 2 * kBf16Tolerance);
}

// Nearly equal keys that are written strongly and never decay make the triangular system hardest. An output is then a
// sum of 64 updates that cancel, each rounded to bf16, so errors grow about eightfold.
TEST_F(GatedDeltaKernel, RepeatedKeys) {
  Problem problem(heads(1, 1), {130}, device);
  const Tensor queries_and_keys = problem.qkvz.slice(1, 0, 256);
  queries_and_keys.copy_(queries_and_keys / 16 + queries_and_keys[0].slice(0, 0, 128).repeat({2}));
  problem.weights.conv.slice(1, 0, 256).fill_(0.25);
  problem.weights.dt_bias.fill_(-30);
  problem.ab.select(1, 1).add_(3);
  expect_matches_reference(problem, 5 * kBf16Tolerance);
}

TEST_F(GatedDeltaKernel, EditingOneRowLeavesTheOthersBits) {
  Problem problem(heads(1, 1), {40, 50, 60}, device);
  const Tensor before = problem.run(*fused).first;
  problem.qkvz.slice(0, 40, 90).mul_(-3);
  problem.ab.slice(0, 40, 90).add_(2);
  const Tensor changed = (problem.run(*fused).first != before).any(1);
  EXPECT_TRUE(changed.slice(0, 40, 90).all().item<bool>());
  EXPECT_EQ(changed.sum().item<int64_t>(), 50);
}

}  // namespace
}  // namespace blockdraft::testing
