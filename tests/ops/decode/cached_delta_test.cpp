#include "ops/decode/cached_delta.h"

#include "support/backends.h"
#include "support/trees.h"

namespace blockdraft::testing {
namespace {

using at::Tensor;

ops::DeltaWeights random_weights(const ops::DeltaShape& shape, at::Device device) {
  at::manual_seed(2);
  return {.shape = shape,
          .conv = at::randn({shape.conv_taps, shape.channels()}, device),
          .decay_rate = at::randn({shape.value_heads}, device).exp(),
          .dt_bias = at::randn({shape.value_heads}, device) - 3,
          .gain = at::rand({shape.value_size}, device) + 0.5};
}

int64_t row_width(const ops::DeltaShape& shape) {
  return shape.channels() + shape.value_width() + 4 * shape.value_heads;
}

ops::DeltaInputs split(const Tensor& rows, const ops::DeltaShape& shape) {
  const auto parts = rows.split_with_sizes(
      {shape.channels(), shape.value_width(), shape.value_heads, shape.value_heads, 2 * shape.value_heads}, 1);
  return {.qkv = parts[0], .z = parts[1], .a = parts[2], .b = parts[3]};
}

TEST(CachedDelta, TokensTreesAndFoldedPathsContinueAsOneRowWould) {
  const ops::DeltaShape shape{2, 4, 8, 16, 4};
  const auto backend = cpu_fp32();
  const ops::DeltaWeights weights = random_weights(shape, at::kCPU);
  const ops::DeltaCache cache(*backend, shape, 1, 2, 24);
  Tensor history = at::empty({0, row_width(shape)});
  for (const int64_t width : {1, 2, 24, 1, 9, 1}) {
    const ops::Step step{places_with({0}, at::kCPU), random_trees(1, width, at::kCPU, width)};
    const Tensor rows = at::randn({width, row_width(shape)});
    const Tensor out = ops::cached_delta(*backend, split(rows, shape), weights, cache, 0, step);
    const auto along = [&](const Tensor& path) {
      return at::cat({history, rows.index_select(0, path.masked_select(path >= 0))});
    };
    for (int64_t node = 0; node < width; ++node) {
      const Tensor row = along(step.tree.paths[0][node]);
      const Tensor whole =
          ops::gated_delta(*backend, split(row, shape), weights, ops::packing_of({row.size(0)}, at::kCPU));
      EXPECT_LT(relative_error(out[node], whole[-1]), kFp32Tolerance) << "node " << node << " of " << width;
    }
    if (width > 1) ops::fold_path(*backend, cache, step, deepest_paths(step.tree));
    history = along(deepest_paths(step.tree)[0]);
  }
}

class CachedDeltaKernel : public KernelTest {
 protected:
  void expect_matches_reference(const ops::DeltaShape& shape, int widest) const;
  void expect_deferring_changes_nothing(const ops::DeltaShape& shape, bool defers) const;
};

/// The states must agree as closely as fp32 allows.
void CachedDeltaKernel::expect_matches_reference(const ops::DeltaShape& shape, int widest) const {
  const ops::DeltaWeights weights = random_weights(shape, device);
  const ops::DeltaCache cache(*fused, shape, 2, 3, 140);
  const ops::DeltaCache expected(*reference, shape, 2, 3, 140);
  expected.states.copy_(cache.states.normal_(0, 0.1));
  expected.recent.copy_(cache.recent.normal_());
  for (const int64_t width : {1, 2, 32, 1, widest}) {
    const ops::Step step{places_with({5, 0}, device),
                         width == 32 ? ops::chain(2, 32, device) : random_trees(2, width, device)};
    for (int64_t layer = 0; layer < 2; ++layer) {
      const Tensor rows = at::randn({2 * width, row_width(shape)}, fused->tensor_options());
      EXPECT_LT(relative_error(
                    ops::cached_delta(*fused, split(rows, shape), weights, cache, layer, step),
                    ops::cached_delta(*reference, split(rows.to(at::kFloat), shape), weights, expected, layer, step)),
                kBf16Tolerance)
          << "width " << width;
    }
    if (width > 1) {
      ops::fold_path(*fused, cache, step, deepest_paths(step.tree));
      ops::fold_path(*reference, expected, step, deepest_paths(step.tree));
    }
    EXPECT_LT(relative_error(cache.states, expected.states), kFp32Tolerance) << "width " << width;
    EXPECT_EQ(relative_error(cache.recent, expected.recent), 0) << "width " << width;
  }
  EXPECT_EQ(fused->paths().at("cached_delta"), "fused");
}

TEST_F(CachedDeltaKernel, MatchesTheReference) { expect_matches_reference({1, 3, 128, 128, 4}, 19); }

void CachedDeltaKernel::expect_deferring_changes_nothing(const ops::DeltaShape& shape, bool defers) const {
  const ops::DeltaWeights weights = random_weights(shape, device);
  const ops::DeltaCache deferring(*fused, shape, 2, 3, 0);
  const ops::DeltaCache eager(*fused, shape, 2, 3, 0);
  eager.states.copy_(deferring.states.normal_(0, 0.1));
  const ops::Step plain{places_with({5, 0}, device), ops::chain(2, 1, device)};
  std::vector<int32_t> counts{0, 0};
  for (int round = 0; round < 2 * ops::kStepsPerWrite + 3; ++round) {
    const ops::Step step{plain.places, plain.tree, at::tensor(counts).to(device)};
    const Tensor before = deferring.states.select(1, 2).clone();
    for (int64_t layer = 0; layer < 2; ++layer) {
      const ops::DeltaInputs inputs = split(at::randn({2, row_width(shape)}, fused->tensor_options()), shape);
      EXPECT_LT(relative_error(ops::cached_delta(*fused, inputs, weights, deferring, layer, step),
                               ops::cached_delta(*fused, inputs, weights, eager, layer, plain)),
                1e-3)
          << round;
    }
    EXPECT_EQ(deferring.states.select(1, 2).equal(before), defers && counts[0] < ops::kStepsPerWrite) << round;
    for (int32_t& count : counts) count = ops::deferred_after_step(count);
    if (round == 1) deferring.settle(1, std::exchange(counts[1], 0));
  }
  deferring.settle(2, counts[0]);
  deferring.settle(1, counts[1]);
  EXPECT_LT(relative_error(deferring.states, eager.states), 1e-6);
  EXPECT_TRUE(deferring.recent.equal(eager.recent));
}

TEST_F(CachedDeltaKernel, DeferredUpdatesGiveTheSameOutputsAndStates) {
  expect_deferring_changes_nothing({2, 6, 128, 128, 4}, /*defers=*/true);
  expect_deferring_changes_nothing({1, 1, 128, 128, 4}, /*defers=*/true);
  expect_deferring_changes_nothing({1, 4, 128, 128, 4}, /*defers=*/true);
}

TEST_F(CachedDeltaKernel, APaddingRowGivesZerosAndLeavesItsCaches) {
  const ops::DeltaShape shape{2, 6, 128, 128, 4};
  const ops::DeltaCache cache(*fused, shape, 1, 3, 0);
  const ops::Step step{places_with({5, 0}, device), ops::chain(2, 1, device),
                       at::tensor({0, ops::kPaddingRow}).to(device)};
  const ops::DeltaInputs inputs = split(at::randn({2, row_width(shape)}, fused->tensor_options()), shape);
  const Tensor out = ops::cached_delta(*fused, inputs, random_weights(shape, device), cache, 0, step);
  for (const int64_t row : {0, 1}) {
    const auto sequence = step.places.sequences[row].item<int64_t>();
    for (const Tensor& written : {out[row], cache.recent[0][sequence], cache.deferred_updates[0][sequence]}) {
      EXPECT_EQ(written.any().item<bool>(), row == 0);
    }
  }
}

TEST_F(CachedDeltaKernel, QuantisesBlocksAsASeparatePassWould) {
  const int64_t key_heads = small_shapes_only() ? 2 : 16;
  const ops::DeltaShape shape{key_heads, 3 * key_heads, 128, 128, 4};
  const ops::DeltaWeights weights = random_weights(shape, device);
  const ops::Places places = places_with({5, 0}, device);
  for (const ops::Step& step : {ops::Step{places, ops::chain(2, 1, device)},
                                {places, ops::chain(2, 1, device), at::tensor({0, ops::kPaddingRow}).to(device)},
                                {places, random_trees(2, 5, device)}}) {
    const ops::DeltaInputs inputs =
        split(at::randn({step.tree.depths.numel(), row_width(shape)}, fused->tensor_options()), shape);
    const auto run = [&](ops::Scaling scaling) {
      return ops::cached_delta(*fused, inputs, weights, {*fused, shape, 1, 3, 10}, 0, step, scaling);
    };
    const Tensor out = run(ops::Scaling::kNone).values;
    EXPECT_TRUE(
        same_codes_and_scales(run(ops::Scaling::kBlocks).quantised, ops::quantise(*fused, out, ops::Scaling::kBlocks)));
    EXPECT_TRUE(run(ops::Scaling::kRows).values.equal(out));
  }
}

TEST_F(CachedDeltaKernel, ShapesThatCannotDeferWriteTheirStatesAtOnce) {
  expect_deferring_changes_nothing({1, 5, 128, 128, 4}, /*defers=*/false);
  expect_deferring_changes_nothing({1, 1, 128, 128, 3}, /*defers=*/false);
}

TEST_F(CachedDeltaKernel, MatchesTheReferenceAtFullSize) {
  if (small_shapes_only()) GTEST_SKIP() << "needs a GPU and large shapes";
  expect_matches_reference({16, 48, 128, 128, 4}, 70);
}

}  // namespace
}  // namespace blockdraft::testing
