// A target that is cut between layers.
#include <future>

#include "base/random.h"
#include "generate/decoder.h"
#include "generate/replies.h"
#include "generate/small_models.h"
#include "target/cut.h"

namespace blockdraft::testing {
namespace {

constexpr int64_t kLayers = 4;

/// The layers of `target_config`, twice.
TargetConfig deeper(const std::string& family) {
  TargetConfig config = target_config(family);
  const std::vector<LayerSpec> once = config.layer_specs;
  config.layer_specs.insert(config.layer_specs.end(), once.begin(), once.end());
  config.layers = kLayers;
  return config;
}

/// Each stage has a backend of its own. On GPUs they take the devices in turn.
Cut cut_before(std::vector<int64_t> layers, at::DeviceType type = at::kCPU) {
  layers.push_back(kLayers);
  Cut cut;
  for (int64_t first = 0; const int64_t end : layers) {
    const ops::SharedBackend backend =
        type == at::kCPU
            ? cpu_fp32()
            : make_backend(parse_device(concat("cuda:", std::ssize(cut) % gpu_count())), ops::Precision::kBf16);
    cut.push_back({backend, {std::exchange(first, end), end}});
  }
  return cut;
}

DrafterConfig drafter_for_all_stages() {
  DrafterConfig config = drafter_config();
  config.target_layers = kLayers;
  config.taps = {0, 3};
  return config;
}

std::vector<Prompt> some_prompts(int64_t count) {
  std::vector<Prompt> prompts;
  for (uint64_t key = 0; std::ssize(prompts) < count; ++key) {
    Prompt& prompt = prompts.emplace_back(random_tokens(key % 2 == 0 ? 100 : 1), key);
    std::ranges::copy(random_tokens(std::ssize(prompts)), std::back_inserter(prompt.tokens));
  }
  return prompts;
}

class CutTargets : public ::testing::TestWithParam<const char*> {
 protected:
  TargetConfig config = deeper(GetParam());
  Target whole = Target::random(config, cpu_fp32(), 0);
};
INSTANTIATE_TEST_SUITE_P(Families, CutTargets, ::testing::Values("qwen3_moe", "qwen3_5_text", "gemma4_text"));

TEST_P(CutTargets, GiveTheWholeTargetsBitsWhereverTheCutsAre) {
  const Tensor tokens = at::tensor(random_tokens(120));
  const ops::Packing packing = ops::packing_of({113, 7}, at::kCPU);
  for (const std::vector<int64_t>& cuts : std::vector<std::vector<int64_t>>{{1}, {2}, {3}, {1, 3}, {1, 2, 3}}) {
    const Target target = Target::random(config, cut_before(cuts), 0);
    for (const OutputRequest& request : {OutputRequest{{3, 0, 2}, true}, {{1}}, {{0}}, {{}, true}}) {
      const TargetOutput expected = whole.forward(tokens, packing, request);
      const TargetOutput output = target.forward(tokens, packing, request);
      EXPECT_TRUE(output.taps.equal(expected.taps)) << join(cuts);
      ASSERT_EQ(output.final_hidden.defined(), request.final_hidden);
      EXPECT_TRUE(!request.final_hidden || output.final_hidden.equal(expected.final_hidden)) << join(cuts);
    }
  }
}

TEST_P(CutTargets, RunOnSeveralThreadsAtOnceAndAfterAnError) {
  Target target = Target::random(config, cut_before({1, 2}), 0);
  const auto fail = [](int64_t stage, const DeviceChain::Bring& /*bring*/) -> TokenMixer& {
    refuse("Stage ", stage, " has failed");
  };
  const Tensor one = at::zeros({1}, at::kInt);
  EXPECT_THROW(target.forward(one, one, fail, {{3}}), UserError);

  std::vector<std::future<Tensor>> logits;
  for (int64_t length = 20; length < 26; ++length) {
    logits.push_back(std::async(std::launch::async, one_pass_logits, std::cref(target), random_tokens(length)));
  }
  for (int64_t length = 20; std::future<Tensor>& each : logits) {
    EXPECT_LT(relative_error(each.get(), one_pass_logits(whole, random_tokens(length++))), kFp32Tolerance);
  }
  target.truncate(2);
  EXPECT_EQ(target.stages().size(), 2);
  EXPECT_THROW(one_pass_logits(target, {1}), c10::Error);
}

TEST_P(CutTargets, DecodeChainsAndTreesAsTheWholeTargetDoes) {
  const Target target = Target::random(config, cut_before({1, 3}), 0);
  const Drafter drafter = Drafter::random(drafter_for_all_stages(), target, 0);
  const Prompt prompt{random_tokens(65)};
  for (const Speculation& speculation : {Speculation{}, {&drafter}, {&drafter, 31}}) {
    const Decoded expected = Decoder(whole, speculation, {.max_new_tokens = 20}, 65).decode(prompt);
    const Decoded decoded = Decoder(target, speculation, {.max_new_tokens = 20}, 65).decode(prompt);
    EXPECT_EQ(decoded.reply.tokens, expected.reply.tokens);
    EXPECT_EQ(decoded.rounds, expected.rounds);
  }
}

TEST_P(CutTargets, WriteTheWholeTargetsRepliesWithPagesRunningOut) {
  const ReplySettings settings{70, {}, {.temperature = 0.8}};
  const std::vector<Prompt> prompts = some_prompts(12);
  std::vector<std::vector<int32_t>> expected(prompts.size());
  generate_replies(whole, prompts, settings,
                   [&](int64_t index, const Reply& reply) { expected[index] = reply.tokens; });

  int64_t preemptions = 0;
  int64_t reused_tokens = 0;
  for (const bool speculates : {false, true}) {
    const Target target = Target::random(config, speculates ? cut_before({1, 3}) : cut_before({1}), 0);
    const Drafter drafter = Drafter::random(drafter_for_all_stages(), target, 0);
    ReplyBatch batch(target, settings, {.drafter = speculates ? &drafter : nullptr, .max_pages = 7});
    for (int64_t index = 0; index < std::ssize(prompts); ++index) batch.add(index, prompts[index]);
    std::vector<std::vector<int32_t>> replies(prompts.size());
    while (batch.pending() > 0) {
      for (const auto& [index, reply] : batch.step()) replies[index] = reply.tokens;
    }
    EXPECT_EQ(replies, expected);
    EXPECT_EQ(batch.counts().speculative_steps > 0, speculates);
    preemptions += batch.counts().preemptions;
    reused_tokens += batch.counts().reused_tokens;
  }
  EXPECT_GT(preemptions, 0);
  EXPECT_GT(reused_tokens, 0);
}

TEST_P(CutTargets, DecodeInGraphsOnGpus) {
  if (gpu_count() == 0) GTEST_SKIP() << "needs a GPU";
  const Cut cut = cut_before({1, 2, 3}, at::kCUDA);
  const Target uncut = Target::random(config, cut[0].backend, 0);
  const Target target = Target::random(config, cut, 0);
  const Drafter drafter = Drafter::random(drafter_for_all_stages(), target, 0);
  const std::vector<Prompt> prompts = some_prompts(40);
  const ReplySettings settings{.max_new_tokens = 90};
  const auto expect_likeliest = [&](int64_t index, const Reply& reply) {
    EXPECT_LT(largest_shortfall(uncut, prompts[index], reply), kNearTie) << index;
  };
  generate_replies(target, prompts, settings, expect_likeliest, {.max_sequences = 16, .drafter = &drafter});
  for (const Speculation& speculation : {Speculation{}, {&drafter}, {&drafter, 63}}) {
    expect_likeliest(0, Decoder(target, speculation, settings, 200).decode(prompts[0]).reply);
  }
  for (const StageSpec& stage : cut) EXPECT_TRUE(stage.backend->all_fused());
}

/// Asks from another thread, since a thread may not try a mutex that it holds.
bool is_free(DeviceLock& lock) {
  return std::async(std::launch::async, [&] { return std::unique_lock(lock.mutex, std::try_to_lock).owns_lock(); })
      .get();
}

TEST(DeviceChain, AMoveThatAGraphAbandonsGivesUpItsLock) {
  DeviceLock lock;
  Graph::Action recorded;
  const PeerLinks links;
  DeviceChain(at::kCPU, links, [&](const auto& prepare) {
    recorded = prepare();
  }).move_to(at::kCPU, &lock, [](const DeviceChain::Bring& /*bring*/) {});
  recorded.start();
  EXPECT_FALSE(is_free(lock));
  recorded.abandon();
  EXPECT_TRUE(is_free(lock));
}

TEST(DeviceChain, AGraphWhoseLaunchFailsGivesUpItsLock) {
  if (gpu_count() == 0) GTEST_SKIP() << "needs a GPU";
  const at::Device device = parse_device("cuda:0");
  const StreamsGuard guard(new_streams({&device, 1}));
  DeviceLock lock;
  const PeerLinks links;
  Graph graph([&](const Graph::Switch& on_switch) {
    DeviceChain(device, links, on_switch).move_to(device, &lock, [](const DeviceChain::Bring& /*bring*/) {});
    on_switch([] { return Graph::Action{[] { refuse("The launch has failed"); }}; });
  });
  graph.capture(new_graph_pool(device));
  EXPECT_EQ(refusal([&] { graph.run(); }), "The launch has failed");
  EXPECT_TRUE(is_free(lock));
}

TEST(BalanceLayers, NoOtherCutHasALighterHeaviestStage) {
  Random random(0, Purpose::kBenchmark);
  for (int trial = 0; trial < 200; ++trial) {
    const int64_t layers = 3 + random.below(10);
    std::vector<double> sums{0};
    while (std::ssize(sums) <= layers) sums.push_back(sums.back() + static_cast<double>(random.below(5)));
    const std::array bases{random.below(9), random.below(9), random.below(9)};
    const auto load = [&](int64_t stage, LayerRange range) {
      return static_cast<double>(bases.at(stage)) + sums[range.end] - sums[range.first];
    };
    const auto heaviest = [&](int64_t one, int64_t two) {
      return std::max({load(0, {0, one}), load(1, {one, two}), load(2, {two, layers})});
    };
    const std::vector<LayerRange> found = balance_layers(layers, 3, load);
    const auto [one, two] = found[1];
    ASSERT_EQ(found, (std::vector<LayerRange>{{0, one}, {one, two}, {two, layers}}));
    ASSERT_TRUE(0 < one && one < two && two < layers);
    for (int64_t first = 1; first < layers; ++first) {
      for (int64_t second = first + 1; second < layers; ++second)
        EXPECT_LE(heaviest(one, two), heaviest(first, second));
    }
  }
}

}  // namespace
}  // namespace blockdraft::testing
