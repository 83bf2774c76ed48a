#include "generate/replies.h"

#include "generate/batch_size.h"
#include "generate/decoder.h"
#include "generate/small_models.h"
#include "generate/speculation_gauge.h"

namespace blockdraft::testing {
namespace {

/// Most begin with one of two long prefixes, and some are repeats.
std::vector<Prompt> prompts_that_share(int64_t count, uint64_t seed) {
  Random random(seed, Purpose::kBenchmark);
  std::vector<Prompt> prompts;
  for (uint64_t key = 0; std::ssize(prompts) < count; ++key) {
    Prompt prompt{random_tokens(std::array{0, 50, 140}[random.below(3)]), key};
    for (const int32_t token : random_tokens(1 + random.below(12) * 7)) prompt.tokens.push_back(token);
    prompts.push_back(std::move(prompt));
  }
  return prompts;
}

/// Adds the prompts a few at a time, between steps.
std::vector<Reply> answer(ReplyBatch& batch, const std::vector<Prompt>& prompts, int64_t at_a_time = 1000) {
  std::vector<Reply> replies(prompts.size());
  for (int64_t added = 0; added < std::ssize(prompts) || batch.pending() > 0;) {
    for (const int64_t end = std::min(added + at_a_time, std::ssize(prompts)); added < end; ++added) {
      batch.add(added, prompts[added]);
    }
    for (auto& [id, reply] : batch.step()) {
      EXPECT_TRUE(replies[id].tokens.empty()) << id;
      replies[id] = std::move(reply);
    }
  }
  return replies;
}

class Batches : public ::testing::TestWithParam<const char*> {
 protected:
  void expect_as_if_alone(const std::vector<Prompt>& prompts, const std::vector<Reply>& replies,
                          const ReplySettings& settings) const {
    Decoder alone(target, {}, settings, 3000);
    for (size_t i = 0; i < prompts.size(); ++i) {
      const Reply expected = alone.decode(prompts[i]).reply;
      EXPECT_EQ(replies[i].tokens, expected.tokens) << i;
      EXPECT_EQ(replies[i].cut_off, expected.cut_off) << i;
    }
  }

  Target target = Target::random(target_config(GetParam()), cpu_fp32(), 0);
  Drafter drafter = Drafter::random(drafter_config(), target, 0);
};
INSTANTIATE_TEST_SUITE_P(Families, Batches, ::testing::Values("qwen3", "qwen3_5_text", "mistral", "gemma4_text"));

TEST_P(Batches, NoScheduleChangesAReply) {
  for (uint64_t seed = 0; seed < 6; ++seed) {
    SCOPED_TRACE(seed);
    Random random(seed, Purpose::kBenchmark);
    const ReplySettings settings{1 + random.below(70), {5}, {.temperature = seed % 3 == 0 ? 0 : 0.7, .seed = seed}};
    const std::vector<Prompt> prompts = prompts_that_share(24, seed);
    ReplyBatch batch(target, settings,
                     {.max_sequences = 1 + random.below(12),
                      .drafter = seed % 2 == 0 ? &drafter : nullptr,
                      .max_pages = random.below(20)});
    expect_as_if_alone(prompts, answer(batch, prompts, 1 + random.below(8)), settings);
    EXPECT_GT(batch.counts().reused_tokens, 0);
  }
}

TEST_P(Batches, SequencesThatRunOutOfPagesAreRunAgain) {
  const ReplySettings settings{150, {}, {.temperature = 1}};
  const std::vector<Prompt> prompts = prompts_that_share(8, 0);
  for (const Drafter* speculating : {static_cast<Drafter*>(nullptr), &drafter}) {
    ReplyBatch batch(target, settings, {.drafter = speculating, .max_pages = 12});
    expect_as_if_alone(prompts, answer(batch, prompts), settings);
    EXPECT_GT(batch.counts().preemptions, 0);
    EXPECT_EQ(batch.counts().speculative_steps > 0, speculating != nullptr);
  }
}

TEST_P(Batches, APrefixIsRunOnceOrTwiceInAWholeJob) {
  const std::vector<int32_t> prefix = random_tokens(2500);  // more than one pass takes
  std::vector<Prompt> prompts(20, {prefix});
  for (int32_t i = 0; i < 20; ++i) prompts[i].tokens.insert(prompts[i].tokens.end(), {i % 16, i / 16, 1});
  const ReplySettings settings{.max_new_tokens = 3};
  ReplyBatch batch(target, settings, {.max_sequences = 4});
  const std::vector<Reply> replies = answer(batch, prompts);
  const int64_t times = target.config().hybrid ? 2 : 1;  // the second saves the state
  EXPECT_LE(batch.counts().prefilled_tokens, times * 2500 + 20 * 3);
  expect_as_if_alone({prompts[1], prompts[19]}, {replies[1], replies[19]}, settings);
}

TEST_P(Batches, AChatGoesOnFromItsLastTurn) {
  const ReplySettings settings{30, {5}, {.temperature = 1}};
  ReplyBatch batch(target, settings);
  std::vector<Prompt> chats{{random_tokens(100), 1}, {random_tokens(101), 2}};
  for (int turn = 0; turn < 4; ++turn) {
    const int64_t before = batch.counts().prefilled_tokens;
    const std::vector<Reply> replies = answer(batch, chats);
    expect_as_if_alone(chats, replies, settings);
    EXPECT_LE(batch.counts().prefilled_tokens - before, turn == 0 ? 201 : 2 * 4);
    for (const int chat : {0, 1}) {
      std::vector<int32_t>& tokens = chats[chat].tokens;
      tokens.insert(tokens.end(), replies[chat].tokens.begin(), replies[chat].tokens.end());
      tokens.insert(tokens.end(), {1, 2, 3});
    }
  }
}

TEST_P(Batches, APrefixIsSharedAfterTheWindowHasPassedIt) {
  std::vector<Prompt> prompts(6, {random_tokens(300)});
  for (int32_t i = 0; i < 6; ++i) {
    prompts[i].tokens.push_back(i);
    for (const int32_t token : random_tokens(2100 + i)) prompts[i].tokens.push_back(token);
  }
  const ReplySettings settings{.max_new_tokens = 3};
  ReplyBatch batch(target, settings, {.max_sequences = 3});
  const std::vector<Reply> replies = answer(batch, prompts);
  EXPECT_GE(batch.counts().reused_tokens, 4 * 300);
  expect_as_if_alone({prompts[1], prompts[5]}, {replies[1], replies[5]}, settings);
}

class BatchesKernel : public KernelTest {};

TEST_F(BatchesKernel, RepliesChooseWhatOnePassWould) {
  const bool small = small_shapes_only();
  const std::vector<Prompt> prompts = prompts_that_share(small ? 4 : 60, 1);
  for (const char* family : {"qwen3_5_text", "qwen3", "qwen3_moe", "gemma4_text", "gpt_oss"}) {
    const Target target = Target::random(target_config(family), fused, 0);
    const Drafter drafter = Drafter::random(drafter_config(), target, 0);
    ReplyBatch batch(target, {.max_new_tokens = small ? 14 : 90}, {.max_sequences = 11, .drafter = &drafter});
    const std::vector<Reply> replies = answer(batch, prompts);
    for (size_t i = 0; i < prompts.size(); ++i) {
      EXPECT_LT(largest_shortfall(target, prompts[i], replies[i]), kNearTie) << family << ", " << i;
    }
    EXPECT_GT(batch.counts().speculative_steps, 0);
    if (small) return;
  }
  EXPECT_TRUE(fused->all_fused()) << Json(fused->paths()).dump();
}

TEST(ReplyBatch, AJobOfLittleMoreThanOneBatchRunsInTwoHalves) {
  const Target target = Target::random(target_config("qwen3"), cpu_fp32(), 0);
  const auto first_to_end = [&](int64_t prompts) {
    ReplyBatch batch(target, {.max_new_tokens = 5}, {.max_sequences = 12});
    for (int32_t id = 0; id < prompts; ++id) batch.add(id, {{id, 1}});
    size_t ended = 0;
    while (ended == 0) ended = batch.step().size();
    return ended;
  };
  EXPECT_EQ(first_to_end(12), 12);
  EXPECT_EQ(first_to_end(14), 7);
  EXPECT_EQ(first_to_end(16), 12);
}

TEST(ReplyBatch, PromptsThatTakeAPassEachStillFillTheBatch) {
  const Target target = Target::random(target_config("qwen3"), cpu_fp32(), 0);
  constexpr int64_t kPlaces = 17;
  constexpr int64_t kPromptTokens = 2000;
  for (const int64_t prompts : {kPlaces, 2 * kPlaces}) {
    ReplyBatch batch(target, {.max_new_tokens = 2 * kPlaces}, {.max_sequences = kPlaces});
    for (int64_t id = 0; id < prompts; ++id) batch.add(id, {random_tokens(kPromptTokens + id)});
    while (batch.step().empty()) {
    }
    const BatchCounts counts = batch.counts();
    EXPECT_GE(counts.prefilled_tokens + counts.reused_tokens, kPlaces * kPromptTokens) << prompts;
  }
}

TEST(BatchSize, StaysWithinItsRoomAndItsDemand) {
  const CacheCosts costs(target_config("qwen3_5_text"), nullptr, ops::Precision::kBf16);
  Random random(0, Purpose::kBenchmark);
  for (int trial = 0; trial < 500; ++trial) {
    const int64_t longest = 1 + random.below(20000);
    const BatchDemand demand{1 + random.below(1024), longest, 1 + random.below(longest)};
    const int64_t least = costs.of(fit_batch(costs, demand, 0).caches);
    const int64_t room = least + random.below(int64_t{1} << (10 + random.below(25)));
    const BatchSize size = fit_batch(costs, demand, room);
    EXPECT_LE(costs.of(size.caches), room) << trial;
    EXPECT_LE(size.sequences, demand.sequences);
    EXPECT_GT(size.caches.pages, std::max(pages_for(longest), size.sequences * pages_for(demand.mean)));
  }
}

TEST(BatchSize, TakesTheLastFewSequencesAlthoughSomePagesAreMissing) {
  const CacheCosts costs(target_config("qwen3_5_text"), nullptr, ops::Precision::kBf16);
  const BatchDemand demand{.sequences = 100, .longest = 6400, .mean = 6400, .mean_reply = 5120};
  const BatchSize ample = fit_batch(costs, demand, INT64_MAX);
  const auto without = [&](int64_t percent) {
    return fit_batch(costs, demand, costs.of(ample.caches) - ample.caches.pages * percent / 100 * costs.page).sequences;
  };
  EXPECT_EQ(without(5), 100);
  EXPECT_LT(without(20), 90);
}

TEST(BatchSize, SlidingLayersHoldOnlyTheirWindow) {
  const TargetConfig config = target_config("mistral");
  const CacheCosts costs(config, nullptr, ops::Precision::kBf16);
  const BatchSize size =
      fit_batch(costs, {.sequences = 100, .longest = 50'000, .mean = 50'000, .pass_tokens = 2048}, INT64_MAX);
  EXPECT_EQ(size.sequences, 100);
  EXPECT_LT(size.caches.window_pages, 100 * 5);
  EXPECT_LT(CacheSize::for_one_sequence(config, 50'000, 2048).window_pages, pages_for(70 + 2048) + 2);
}

TEST(SpeculationGauge, FollowsWhicheverIsFaster) {
  SpeculationGauge gauge;
  const auto speculative_steps = [&](int64_t size, double accepted) {
    int count = 0;
    for (int step = 0; step < 5000; ++step) {
      const bool speculates = gauge.next_step_speculates(size);
      gauge.record(size, speculates, speculates ? accepted : 1, speculates ? 2 : 1);
      count += speculates ? 1 : 0;
    }
    return count;
  };
  EXPECT_LT(speculative_steps(64, 1.5), 150);
  EXPECT_GT(speculative_steps(4, 3), 4850);
  EXPECT_GT(speculative_steps(64, 3), 4000);
}

}  // namespace
}  // namespace blockdraft::testing
