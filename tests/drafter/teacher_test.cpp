#include "drafter/teacher.h"

#include <set>

#include "drafter/objective.h"
#include "support/backends.h"
#include "support/random_rows.h"

namespace blockdraft::testing {
namespace {

using at::Tensor;

constexpr int64_t kVocabulary = 19;

/// Random rows with gaps in their masks, and a few unused blocks.
struct Problem {
  explicit Problem(int64_t seed) {
    Random random(seed, Purpose::kBenchmark, {});
    PackedRows rows;
    for (const Row& row : random_rows(3, 40, kVocabulary, random)) rows.append(row);
    const std::vector<int32_t> anchors = sample_anchors(rows, 1 + random.below(40), random);
    tables =
        blank_tables(BatchShape::fitting(rows, std::ssize(anchors) + seed % 3, 2 + random.below(7), seed % 2 == 1));
    tables.fill(rows, anchors, 0);
    at::manual_seed(seed);
    hidden = at::randn({tables.shape.tokens, 8});
    head = at::randn({kVocabulary, 8});
  }

  Teacher teacher() const { return {*backend, hidden, ops::Linear{head}, tables.anchors.indices, tables.labels}; }
  /// [blocks, drafts]
  Tensor positions() const { return tables.anchors.indices.unsqueeze(1) + at::arange(tables.shape.drafts()); }

  ops::SharedBackend backend = cpu_fp32();
  BatchTables tables;
  Tensor hidden;
  Tensor head;
};

TEST(Teacher, GivesEachLabelledSlotTheLogitsOfItsPositionWithTheLeastCapacity) {
  for (int64_t seed = 0; seed < 30; ++seed) {
    const Problem problem(seed);
    const int64_t blocks = problem.tables.shape.anchors;
    const int64_t head_blocks = 1 + seed % 5;
    const HeadCapacity capacity = head_capacity(problem.tables, blocks, head_blocks);
    Teacher teacher = problem.teacher();
    for (int64_t first = 0; first < blocks; first += head_blocks) {
      const Tensor labelled = problem.tables.labels.slice(0, first, first + head_blocks) >= 0;
      const ops::TeacherLogits teacher_logits = teacher.next(labelled.size(0), capacity.positions);
      const Tensor wanted = problem.positions().slice(0, first, first + head_blocks).masked_select(labelled);
      EXPECT_LT(
          relative_error(teacher_logits.logits.index_select(0, teacher_logits.rows.masked_select(labelled.flatten())),
                         problem.hidden.index_select(0, wanted).mm(problem.head.t())),
          kFp32Tolerance)
          << "seed " << seed << ", block " << first;
      EXPECT_LT(teacher_logits.rows.max().item<int64_t>(), teacher_logits.logits.size(0));
    }
  }
}

TEST(Teacher, MakesEachPositionOnce) {
  for (int64_t seed = 0; seed < 10; ++seed) {
    const Problem problem(seed);
    const int64_t blocks = problem.tables.shape.anchors;
    Teacher teacher = problem.teacher();
    std::set<int64_t> made;
    for (int64_t block = 0; block < blocks; ++block) {
      const Tensor wanted = problem.positions()[block].masked_select(problem.tables.labels[block] >= 0);
      const int64_t before = std::ssize(made);
      for (const Tensor& position : wanted.unbind()) made.insert(position.item<int64_t>());
      const int64_t rows = std::max<int64_t>(std::ssize(made) - before, 1);
      EXPECT_EQ(teacher.next(1, HeadCapacity::kCounted).logits.size(0), rows + problem.tables.shape.drafts());
    }
    EXPECT_EQ(head_capacity(problem.tables, blocks, blocks).positions, std::ssize(made));
  }
}

TEST(Teacher, FailsWithTooLittleCapacity) {
  const Problem problem(4);
  const int64_t blocks = problem.tables.shape.anchors;
  EXPECT_THROW(problem.teacher().next(blocks, head_capacity(problem.tables, blocks, blocks).positions - 1), c10::Error);
}

}  // namespace
}  // namespace blockdraft::testing
