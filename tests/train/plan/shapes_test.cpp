#include "train/plan/shapes.h"

#include "drafter/objective.h"
#include "support/backends.h"
#include "support/random_rows.h"
#include "train/run/devices.h"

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
      : recipe(TrainSettings::from_json(settings_with(changes)), TargetConfig::parse({kTarget, "a small target"})),
        plan(make_plan(recipe, Machine())),
        data(TokenRows::copy_of(rows, kVocabulary), {kTokens, kAnchors}),
        capacity{kTokens, data.counts().most_rows_in_a_batch, kAnchors, 8, recipe.drafter.shifted()} {
    recipe.fit_to_epoch(data.size());
  }

  /// The loss, accuracy and gradient norm of each step.
  at::Tensor figures(bool fixed_shapes) const {
    Models models(recipe, plan);
    models.draw_at_random(/*targets=*/true);
    std::vector<double> all;
    const auto keep = [&](const StepReport& report) {
      all.insert(all.end(), {report.figures.loss, report.figures.accuracy, report.figures.gradient_norm});
    };
    run_pipeline({.recipe = recipe,
                  .plan = plan,
                  .data = data,
                  .exam = Exam(),
                  .targets = models.target_seats(),
                  .drafters = models.drafter_seats(),
                  .fixed_shapes = fixed_shapes},
                 {.on_step = keep});
    return at::tensor(all);
  }

  Shapes fixed_shapes() const { return {recipe, plan, data, capacity, /*fixed=*/true}; }

  Recipe recipe;
  Plan plan;
  Dataset data;
  BatchShape capacity;

 private:
  static inline const Json kTarget{{"model_type", "llama"},   {"vocab_size", kVocabulary}, {"hidden_size", 32},
                                   {"intermediate_size", 32}, {"num_hidden_layers", 2},    {"num_attention_heads", 2}};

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
  EXPECT_EQ(shapes.for_exam({}, 0), run.capacity);
  EXPECT_LE(all.size(), 16);

  constexpr int64_t kBatches = 200;  // more than were sampled
  int64_t shorter = 0;
  int64_t with_less_head = 0;
  for (int64_t index = 0; index < kBatches; ++index) {
    const MicroBatch batch = run.data.micro_batch(index);
    const BatchShape shape = shapes.for_lesson(batch);
    EXPECT_EQ(std::ranges::count(all, shape), 1);
    const BatchTables tables = blank_tables(shape);
    tables.fill(batch.rows, batch.anchors, 0);
    const HeadCapacity need = head_capacity(tables, run.plan.chunk_anchors, run.recipe.drafter.blocks_in(run.plan.head_rows));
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
