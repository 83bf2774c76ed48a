#include "train/pipeline/faulty_rows.h"

#include <gtest/gtest.h>

namespace blockdraft::testing {
namespace {

constexpr int32_t kPoison = 99;
constexpr int64_t kTile = 16;

/// As a kernel might: the poison spoils its whole tile, and all that follows.
std::vector<bool> spreading(const MicroBatch& batch) {
  const std::vector<int32_t>& tokens = batch.rows.tokens;
  std::vector<bool> finite(tokens.size(), true);
  const auto poison = std::ranges::find(tokens, kPoison);
  if (poison != tokens.end())
    std::fill(finite.begin() + (poison - tokens.begin()) / kTile * kTile, finite.end(), false);
  return finite;
}

TEST(FaultyRows, OnlyTheRowsAtFaultLoseTheirAnchors) {
  for (uint64_t seed = 0; seed < 50; ++seed) {
    Random random(seed, Purpose::kBenchmark);
    MicroBatch batch;
    std::vector<int64_t> poisoned;
    std::vector<int32_t> kept;
    for (int64_t number = 0; number < 12; ++number) {
      const int64_t length = 2 + random.below(20);
      Row row{std::vector<int32_t>(length, 1), std::vector<uint8_t>(length, 1)};
      batch.anchors.push_back(batch.rows.bounds.back());
      if (random.below(5) == 0) {
        row.tokens[random.below(length)] = kPoison;
        poisoned.push_back(number);
      } else {
        kept.push_back(batch.anchors.back());
      }
      batch.rows.append(row);
    }
    EXPECT_EQ(blank_faulty_rows(batch, spreading), poisoned) << seed;
    EXPECT_EQ(batch.anchors, kept) << seed;
    EXPECT_EQ(std::ranges::count(batch.rows.tokens, kPoison), 0) << seed;
  }
}

}  // namespace
}  // namespace blockdraft::testing
