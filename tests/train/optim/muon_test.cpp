#include "train/optim/muon.h"

#include <thread>

#include <ATen/ATen.h>

#include "ops/optim/orthogonalise.h"
#include "support/backends.h"

namespace blockdraft::testing {
namespace {

constexpr ops::AdamWSettings kRule{.learning_rate = 0.1, .weight_decay = 0.2};

DrafterConfig drafter_of(int64_t hidden, int64_t mlp_width, int64_t heads, int64_t head_size, size_t layers) {
  return {.hidden = hidden,
          .mlp_width = mlp_width,
          .heads = heads,
          .kv_heads = heads / 4,
          .head_size = head_size,
          .taps = {0, 1, 2, 3, 4},
          .layers = std::vector<ops::Visibility>(layers)};
}

DrafterConfig small() { return drafter_of(24, 72, 4, 8, 2); }

/// The same parameters however the buckets are padded.
Buckets random_buckets(uint64_t seed, int64_t workers) {
  Buckets buckets = allocate_buckets(small(), at::kFloat, workers);
  at::Generator generator = at::detail::createCPUGenerator(seed);
  for (const auto& [name, values] : view_by_name(small(), buckets)) values.normal_(0, 1, generator);
  return buckets;
}

/// The weights after a step at each of `scales`. Step i has the gradients of seed i + 1, or NaNs if it is skipped.
NamedTensors trained(int64_t workers, const std::vector<double>& scales) {
  const ops::SharedBackend backend = cpu_fp32();
  const Buckets weights = random_buckets(0, workers);
  const auto work = [&](Exchange& peers) {
    const Buckets gradients = allocate_buckets(small(), at::kFloat, workers);
    std::vector<Shard> shards;
    for (size_t bucket = 0; bucket < weights.size(); ++bucket) {
      const Tensor own = peers.shard(weights[bucket]);
      shards.push_back({peers.shard(gradients[bucket]), {own.clone(), at::zeros_like(own), at::zeros_like(own)}, own});
    }
    const Muon muon(small(), *backend, &peers, gradients, shards);
    for (size_t step = 0; step < scales.size(); ++step) {
      const Buckets given = random_buckets(step + 1, workers);
      for (size_t bucket = 0; bucket < weights.size(); ++bucket) {
        gradients[bucket].fill_(NAN);  // only its own shard is the worker's to read
        if (scales[step] != 0) shards[bucket].gradient.copy_(peers.shard(given[bucket]));
      }
      const Update update{kRule, at::scalar_tensor(scales[step]), at::scalar_tensor(static_cast<double>(step + 1))};
      muon.find_directions(update);
      for (int bucket = 0; bucket < std::ssize(weights); ++bucket) muon.move(bucket, update);
    }
  };
  ThreadExchangeGroup group(workers, {});
  std::vector<std::jthread> threads;
  threads.reserve(workers);
  for (int64_t rank = 0; rank < workers; ++rank) threads.emplace_back([&, rank] { work(*group.join(rank, at::kCPU)); });
  threads.clear();
  return view_by_name(small(), weights);
}

TEST(Muon, MovesMatricesByTheirOrthogonalisedMomentumAndGainsByAdamW) {
  const NamedTensors actual = trained(1, {1, 0.5});
  const std::array gradients{view_by_name(small(), random_buckets(1, 1)), view_by_name(small(), random_buckets(2, 1))};
  for (const auto& [name, weight] : view_by_name(small(), random_buckets(0, 1))) {
    const ops::AdamWState state{weight, at::zeros_like(weight), at::zeros_like(weight)};
    for (int step = 1; step <= 2; ++step) {
      const Tensor gradient = gradients[step - 1].at(name) / step;
      if (weight.dim() == 1) {
        ops::adamw_step(*cpu_fp32(), kRule, gradient, at::scalar_tensor(1), at::scalar_tensor(step), state, weight);
        continue;
      }
      const std::array direction{gradient.lerp(state.mean.lerp_(gradient, 0.05), 0.95)};
      ops::orthogonalise(*cpu_fp32(), direction, 0.2 * std::sqrt(std::max(weight.size(0), weight.size(1))),
                         at::empty({6 * weight.numel()}));
      weight.mul_(0.98).sub_(direction[0], 0.1);
    }
    EXPECT_LT(relative_error(actual.at(name), weight), 1e-5) << name;
  }
}

TEST(Muon, DoesNotDependOnTheNumberOfWorkersOrOnASkippedStep) {
  const NamedTensors expected = trained(1, {1, 0.5});
  for (const int64_t workers : {1, 2, 3, 17}) {  // the last has more workers than matrices
    for (const auto& [name, weight] : trained(workers, {1, 0.5, 0})) {
      EXPECT_LT(relative_error(weight, expected.at(name)), 1e-6) << name << " with " << workers;
    }
  }
}

TEST(Muon, DividesItsWorkEvenlyInBoundedMemory) {
  const DrafterConfig large = drafter_of(5120, 17408, 32, 128, 5);
  const MuonCost alone = muon_cost(large, 1);
  EXPECT_NEAR(alone.flops, 85e12, 1e12);
  EXPECT_EQ(alone.scratch_elements, 5 * ops::orthogonalise_scratch_elements(5120, 17408));
  for (const int64_t workers : {2, 3, 4, 8}) {
    const MuonCost shared = muon_cost(large, workers);
    const double even = alone.flops / static_cast<double>(workers);
    EXPECT_GE(shared.flops, even);
    EXPECT_LT(shared.flops, 1.1 * even);
    EXPECT_LE(shared.scratch_elements, alone.scratch_elements);
  }
}

}  // namespace
}  // namespace blockdraft::testing
