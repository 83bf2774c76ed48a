#include "train/plan/shapes.h"

#include "drafter/objective.h"
#include "features/target_source.h"
#include "support/backends.h"
#include "support/random_rows.h"
#include "train/pipeline/pipeline.h"
#include "train/run/backends.h"

namespace blockdraft::testing {
namespace {

constexpr int64_t kTokens = 256;
constexpr int64_t kAnchors = 96;
constexpr int64_t kVocabulary = 200;

/// They leave many tokens, blocks and slots of a micro-batch unused.
std::vector<Row> ragged_rows() {
  Random random(0, Purpose::kBenchmark, {});
  std::vector<Row> rows = random_rows(12, 30, kVocabulary, random);
  for (const Row& row : random_rows(80, kTokens, kVocabulary, random)) {
    if (std::ssize(row.tokens) > kTokens / 2) rows.push_back(row);
  }
  return rows;
}

class SmallRun {
 public:
  SmallRun(const std::vector<Row>& rows, const Json& changes)
      : settings(TrainSettings::from_json(settings_with(changes))),
        config(resolve(settings, new_source()->info())),
        plan(make_plan({settings, config, *new_source(), Machine()})),
        data(TokenRows::copy_of(rows, kVocabulary), {kTokens, kAnchors}),
        capacity{kTokens, data.counts().most_rows_in_a_batch, kAnchors, 8, config.drafter.shifted()} {}

  /// The loss, accuracy and gradient norm of each step.
  at::Tensor figures(bool fixed_shapes) const {
    const Backends backends(plan, settings);
    const std::unique_ptr<FeatureSource> source = new_source();
    source->load({config.features(), backends.of_targets(), backends.of_drafters()}, no_progress);
    std::vector<double> all;
    const auto keep = [&](const StepReport& report) {
      all.insert(all.end(), {report.figures.loss, report.figures.accuracy, report.figures.gradient_norm});
    };
    run_pipeline({.config = config,
                  .length = resolve_length(settings, config, data.size()),
                  .plan = plan,
                  .data = data,
                  .evaluation = EvalData(),
                  .source = *source,
                  .targets = backends.of_targets(),
                  .drafters = backends.of_drafters(),
                  .probes = {.fixed_shapes = fixed_shapes}},
                 {.on_step = keep});
    return at::tensor(all);
  }

  Shapes fixed_shapes() const { return {config, plan, data, capacity, /*fixed=*/true}; }

  TrainSettings settings;
  RunConfig config;
  Plan plan;
  Dataset data;
  BatchShape capacity;

 private:
  static inline const Json kTarget{{"model_type", "llama"},   {"vocab_size", kVocabulary}, {"hidden_size", 32},
                                   {"intermediate_size", 32}, {"num_hidden_layers", 2},    {"num_attention_heads", 2}};

  static std::unique_ptr<FeatureSource> new_source() {
    return random_target_source(TargetConfig::parse({kTarget, "a small target"}), 0);
  }

  static Json settings_with(const Json& changes) {
    Json settings{{"device", "cpu"},     {"layers", 1}, {"block_size", 8}, {"batch_tokens", kTokens},
                  {"anchors", kAnchors}, {"steps", 6},  {"accumulate", 2}, {"loss", "kl"}};
    settings.update(changes);
    return settings;
  }
};

TEST(Shapes, FullMicroBatchesOfReplyNeedOnlyTheLargest) {
  const Row full{std::vector<int32_t>(kTokens, 1), std::vector<uint8_t>(kTokens, 1)};
  const SmallRun run({full}, {{"loss", "ce"}});
  EXPECT_EQ(run.fixed_shapes().all(), std::vector{run.capacity});
}

TEST(Shapes, EachMicroBatchGetsOneThatHoldsItAndMostGetASmallerOne) {
  const SmallRun run(ragged_rows(), Json::object());
  const Shapes shapes = run.fixed_shapes();
  const std::vector<BatchShape> all = shapes.all();
  EXPECT_EQ(all.front(), run.capacity);
  EXPECT_EQ(shapes.for_evaluation({}, 0), run.capacity);
  EXPECT_LE(all.size(), 16);

  constexpr int64_t kBatches = 200;  // more than were sampled
  int64_t shorter = 0;
  int64_t with_less_head = 0;
  for (int64_t index = 0; index < kBatches; ++index) {
    const MicroBatch batch = run.data.micro_batch(index);
    const BatchShape shape = shapes.for_training(batch);
    EXPECT_EQ(std::ranges::count(all, shape), 1);
    const BatchTables tables = blank_tables(shape);
    tables.fill(batch.rows, batch.anchors, 0);
    const HeadCapacity need =
        head_capacity(tables, run.plan.chunk_anchors, run.config.drafter.blocks_in(run.plan.head_rows));
    EXPECT_LE(need.labels, shape.head.labels);
    EXPECT_LE(need.positions, shape.head.positions);
    shorter += shape.tokens < kTokens ? 1 : 0;
    with_less_head += shape.head.labels < kAnchors * shape.drafts() ? 1 : 0;
  }
  EXPECT_GT(shorter, kBatches / 4);
  EXPECT_GT(with_less_head, kBatches / 2);
}

TEST(Shapes, PaddingChangesNoFigureOfATrainingRun) {
  const std::vector<Json> variations{
      {{"loss", "ce"}},
      {{"loss", "ce"}, {"weighting", "dpace"}, {"chunk_anchors", 50}, {"head_rows", 250}},
      {{"loss", "kl"}, {"chunk_anchors", 70}, {"head_rows", 280}},
      {{"arch", "dspark"}, {"loss", "ce:0.1,tv:0.9"}, {"head_rows", 400}},
      {{"arch", "dflash2"}, {"loss", "ce"}}};
  for (const Json& changes : variations) {
    const SmallRun run(ragged_rows(), changes);
    ASSERT_GT(run.fixed_shapes().all().size(), 2) << changes;
    const at::Tensor fixed = run.figures(/*fixed_shapes=*/true);
    ASSERT_EQ(fixed.size(0), 18);
    EXPECT_LT(relative_error(fixed, run.figures(/*fixed_shapes=*/false)), kFp32Tolerance) << changes;
  }
}

}  // namespace
}  // namespace blockdraft::testing
