#include "data/dataset.h"

#include <map>
#include <set>

#include "data/tables.h"
#include "support/backends.h"

namespace blockdraft {
namespace {

using testing::refusal;

constexpr int64_t kVocabulary = 1000;

/// A row's first token is its conversation, and its last its own number.
std::vector<Row> numbered_rows(int32_t count, int32_t conversations, uint64_t seed) {
  Random random(seed, Purpose::kBenchmark);
  std::vector<Row> rows;
  for (int32_t number = 0; number < count; ++number) {
    const int64_t length = 3 + random.below(30);
    Row& row = rows.emplace_back(std::vector<int32_t>(length, number), std::vector<uint8_t>(length, 1));
    row.tokens[0] = number % conversations;
    row.trained[0] = 0;
  }
  return rows;
}

Dataset dataset_of(const std::vector<Row>& rows, double held_out, uint64_t seed = 0) {
  return {TokenRows::copy_of(rows, kVocabulary),
          {.batch_tokens = 64, .anchors = 10, .held_out_fraction = held_out, .max_held_out = 100, .seed = seed}};
}

std::vector<int32_t> row_numbers(const Dataset& data, int64_t epoch) {
  std::vector<int32_t> numbers;
  for (int64_t index = epoch * data.size(); index < (epoch + 1) * data.size(); ++index) {
    const PackedRows rows = data.micro_batch(index).rows;
    for (int64_t row = 0; row < rows.rows(); ++row) numbers.push_back(rows.tokens[rows.bounds[row + 1] - 1]);
  }
  return numbers;
}

std::vector<int32_t> values_of(const at::Tensor& table) {
  return {table.const_data_ptr<int32_t>(), table.const_data_ptr<int32_t>() + table.numel()};
}

TEST(Dataset, EveryEpochHoldsEachRowOnceInAnOrderOfItsOwn) {
  for (int32_t seed = 0; seed < 20; ++seed) {
    const int32_t count = 60 + 17 * seed;
    const Dataset data = dataset_of(numbered_rows(count, count, seed), 0, seed);
    const std::vector<int32_t> first = row_numbers(data, 0);
    const std::vector<int32_t> second = row_numbers(data, 1);
    EXPECT_EQ(std::ssize(first), count);
    EXPECT_EQ(std::ssize(std::set(first.begin(), first.end())), count);
    EXPECT_TRUE(std::ranges::is_permutation(first, second));
    EXPECT_NE(first, second);
  }
}

TEST(Dataset, MicroBatchesAreNearlyFullAndTheirAnchorsValid) {
  const Dataset data = dataset_of(numbered_rows(900, 900, 1), 0);
  EXPECT_GT(data.counts().tokens, 0.97 * 64 * data.size());
  for (int64_t index = 0; index < data.size(); ++index) {
    const auto [rows, anchors, unseen, branches] = data.micro_batch(index);
    EXPECT_LE(rows.tokens.size(), 64);
    EXPECT_EQ(anchors.size(), std::min<size_t>(10, rows.candidates.size()));
    EXPECT_TRUE(std::ranges::includes(rows.candidates, anchors));
    EXPECT_EQ(anchors, data.micro_batch(index).anchors);
    for (const int32_t anchor : anchors)
      EXPECT_TRUE(rows.trained[anchor] && rows.row_of(anchor) == rows.row_of(anchor + 1));
  }
}

TEST(Dataset, NoConversationIsOnBothSides) {
  const Dataset data = dataset_of(numbered_rows(300, 50, 2), 0.2);
  std::set<int32_t> held_out;
  for (const Row& row : data.held_out()) held_out.insert(row.tokens[0]);
  EXPECT_EQ(held_out.size(), 10);
  EXPECT_EQ(row_numbers(data, 0).size(), 240);
  for (const int32_t number : row_numbers(data, 0)) EXPECT_FALSE(held_out.contains(number % 50));
}

TEST(Dataset, CopiesOfOnePromptAllTrain) {
  const Dataset data = dataset_of(std::vector(50, numbered_rows(1, 1, 3)[0]), 0.5);
  EXPECT_TRUE(data.held_out().empty());
  EXPECT_EQ(data.counts().rows, 50);
}

TEST(Dataset, RefusesAnIdOutsideTheVocabulary) {
  for (const int32_t id : {-1, 1000}) {
    std::vector<Row> rows = numbered_rows(5, 5, 4);
    rows[3].tokens[1] = id;
    EXPECT_NE(refusal([&] { dataset_of(rows, 0); }).find(concat(" ", id)), std::string::npos);
  }
}

TEST(BatchTables, LabelsStopAtTheRowsEndAndSkipUntrainedTokens) {
  PackedRows rows;
  rows.append({{10, 11, 12, 13, 14}, {0, 1, 1, 0, 1}});
  rows.append({{20, 21, 22}, {0, 1, 1}});
  const BatchShape shape{.tokens = 10, .rows = 3, .anchors = 3, .block_size = 4};
  const BatchTables tables(at::empty({shape.buffer_size()}, at::kInt), shape);
  tables.fill(rows, rows.candidates, 99);
  EXPECT_EQ(values_of(tables.packing.positions), (std::vector{0, 1, 2, 3, 4, 0, 1, 2, 0, 1}));
  EXPECT_EQ(values_of(tables.packing.row_bounds), (std::vector{0, 5, 8, 10, 10}));
  EXPECT_EQ(values_of(tables.anchors.row_starts), (std::vector{0, 5, 10}));
  EXPECT_EQ(values_of(tables.block_tokens), (std::vector{11, 99, 99, 99, 21, 99, 99, 99, 99, 99, 99, 99}));
  EXPECT_EQ(values_of(tables.labels), (std::vector{12, -1, 14, 22, -1, -1, -1, -1, -1}));
}

}  // namespace
}  // namespace blockdraft
