#include "drafter/labels.h"

#include <ATen/ATen.h>
#include <gtest/gtest.h>

namespace blockdraft::testing {
namespace {

Tensor blocks_of_three(const std::vector<int32_t>& values) { return at::tensor(values).view({-1, 3}); }

TEST(Labels, EndAtTheFirstGap) {
  EXPECT_TRUE(up_to_first_gap(blocks_of_three({4, -1, 5, 0, 1, 2})).equal(blocks_of_three({4, -1, -1, 0, 1, 2})));
}

TEST(Labels, OfTheTargetEndWithItsOwnTokenWhereTheDataDeparts) {
  // The data is 10, 11, 12, 13, 14, 15. After 12 the target would write 99, and after any other what the data has.
  const Tensor choices = at::tensor({11, 12, 99, 14, 15, 16});
  const Tensor anchors = at::tensor({0, 1, 2, 3, 6});  // the last block is unused
  const Tensor labels = blocks_of_three({11, 12, 13, 12, 13, 14, 13, 14, 15, 14, 15, -1, -1, -1, -1});
  const Tensor expected = blocks_of_three({11, 12, 99, 12, 99, -1, 99, -1, -1, 14, 15, -1, -1, -1, -1});
  EXPECT_TRUE(target_labels(labels, anchors, choices).equal(expected));
}

}  // namespace
}  // namespace blockdraft::testing
