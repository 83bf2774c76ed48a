#include "ops/rowwise/embedding_gradient.h"

#include "ops/dense_support.h"

namespace blockdraft::testing {
namespace {

using at::Tensor;

using EmbeddingGradientKernel = DenseKernelTest;

TEST_F(EmbeddingGradientKernel, MatchesReferenceAndRepeats) {
  using Case = std::array<int64_t, 4>;
  for (const auto& [count, ids_per_row, width, vocabulary] :
       cases<Case>({{1, 1, 8, 3}, {64, 1, 8, 1}, {33, 3, 24, 500}, {150, 16, 256, 40}}, {{7680, 16, 256, 248320}})) {
    SCOPED_TRACE(concat(count, " x ", ids_per_row, " x ", width, " into ", vocabulary));
    // Low ids are so frequent that they span many tiles, and -1 is among them.
    const Tensor ids = (at::rand({count, ids_per_row}, device).pow(6) * vocabulary).to(at::kInt);
    if (vocabulary > 3) ids.slice(0, 0, count, 2).sub_(1);
    const Tensor weights = at::randn(ids.sizes(), device);
    const Tensor rows = at::randn({count, width}, device);
    const auto contribute_twice = [&, size = vocabulary](const ops::Backend& backend) {
      ops::Gradient table{at::full({size, rows.size(1)}, NAN, rows.options())};
      ops::embedding_gradient(backend, ids, weights, rows, table);
      ops::embedding_gradient(backend, ids.flip(0), weights, rows, table);
      return table.sum;
    };
    const Tensor result = contribute_twice(*fused);
    EXPECT_LT(relative_error(result, contribute_twice(*reference)), kFp32Tolerance);
    EXPECT_TRUE(result.equal(contribute_twice(*fused)));
  }
}

}  // namespace
}  // namespace blockdraft::testing
