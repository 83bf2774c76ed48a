#include "ops/gemm/row_scaled_gemm.h"

#include "ops/dense_support.h"
#include "ops/gemm/capabilities.h"

namespace blockdraft::testing {
namespace {

using at::Tensor;

TEST(Capabilities, AvoidEachFaultOnlyWhereItIs) {
  for (const int capability : {89, 90, 100, 103, 120}) {
    EXPECT_EQ(ops::may_use_torch_row_scales(capability), capability != 89);
    EXPECT_EQ(ops::flattens_clusters(capability), capability == 90);
    EXPECT_EQ(ops::keeps_fp8_blocks(capability), capability != 100 && capability != 103);
  }
}

using RowScaledGemmKernel = DenseKernelTest;

TEST_F(RowScaledGemmKernel, WritesOrAddsInEitherDtypeAtAnyDepth) {
  if (!computes_fp8()) GTEST_SKIP() << "needs a GPU with FP8";
  using Case = std::array<int64_t, 3>;
  for (const auto& [rows, depth, columns] : cases<Case>({{37, 48, 80}, {131, 256, 144}}, {{1930, 4112, 6144}})) {
    const auto operand = [&](int64_t count) {
      return ops::quantise(*fused, random({count, depth}).mul_(random({count, 1}).exp()));
    };
    const ops::Operand left = operand(rows);
    const ops::Operand right = operand(columns);
    const Tensor expected = ops::dequantise(left).mm(ops::dequantise(right).t());
    const Tensor nan = at::full({rows, columns + 8}, NAN, device);
    for (const Tensor& out : {nan.narrow(1, 0, columns), nan.narrow(1, 0, columns).to(at::kBFloat16).contiguous()}) {
      for (const int contributions : {1, 2}) {
        ops::row_scaled_gemm(*fused, {.left = left, .right = right, .out = out, .accumulate = contributions > 1});
        EXPECT_LT(relative_error(out, contributions * expected), kBf16Tolerance) << rows << " rows in " << out.dtype();
      }
    }
    EXPECT_TRUE(nan.narrow(1, columns, 8).isnan().all().item<bool>());
  }
}

}  // namespace
}  // namespace blockdraft::testing
