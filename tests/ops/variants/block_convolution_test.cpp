#include "ops/variants/block_convolution.h"

#include "ops/dense_support.h"

namespace blockdraft::testing {
namespace {

using at::Tensor;

TEST(BlockConvolution, MatchesAutograd) {
  const Tensor x = leaf({2, 5, 6});
  const Tensor base = leaf({3, 6});
  const Tensor deltas = leaf({2, 5, 3, 2});
  Tensor expected = at::zeros({2, 5, 6});
  for (int64_t j = 0; j < 3; ++j) {
    expected = expected + (base[j] + deltas.select(2, j).repeat_interleave(3, 2)) * at::pad(x, {0, 0, j, -j});
  }
  const Tensor grad_out = at::randn({10, 6});
  expected.flatten(0, 1).backward(grad_out);

  const ops::Convolution convolution{base.detach(), deltas.detach().flatten(0, 1).clone(), 5};
  const Tensor rows = x.detach().flatten(0, 1);
  ops::Gradient grad_base = fresh_gradient(base);
  EXPECT_LT(relative_error(ops::block_convolution(*cpu_fp32(), rows, convolution), expected.flatten(0, 1)),
            kFp32Tolerance);
  const Tensor grad_x = ops::block_convolution_backward(*cpu_fp32(), grad_out, rows, convolution, grad_base);
  EXPECT_LT(relative_error(grad_x, x.grad().flatten(0, 1)), kFp32Tolerance);
  EXPECT_LT(relative_error(grad_base.sum, base.grad()), kFp32Tolerance);
  EXPECT_LT(relative_error(convolution.deltas, deltas.grad().flatten(0, 1)), kFp32Tolerance);
}

using BlockConvolutionKernel = DenseKernelTest;

TEST_F(BlockConvolutionKernel, MatchesReference) {
  using Case = std::array<int64_t, 5>;
  for (const auto& [blocks, block_size, width, size, group] : cases<Case>(
           {{1, 2, 8, 1, 8}, {3, 2, 576, 2, 16}, {17, 5, 1088, 3, 32}, {2, 32, 960, 2, 16}, {3, 4, 512, 4, 256}},
           {{512, 16, 5120, 2, 16}, {2049, 3, 576, 2, 16}, {300, 8, 2048, 2, 16}})) {
    SCOPED_TRACE(concat(blocks, " x ", block_size, " x ", width, ", size ", size, ", group ", group));
    const Tensor x = random({blocks * block_size, width});
    const Tensor grad_out = random(x.sizes());
    const Tensor sides = random({x.size(0), 2, size, width / group});
    const Tensor other_side = sides.select(1, 0).clone();
    const ops::Convolution convolution{random({size, width}), sides.select(1, 1), block_size};
    const ops::Convolution fp32{to_fp32(convolution.base), to_fp32(convolution.deltas), block_size};
    EXPECT_LT(relative_error(ops::block_convolution(*fused, x, convolution),
                             ops::block_convolution(*reference, to_fp32(x), fp32)),
              kBf16Tolerance);

    ops::Gradient base = fresh_gradient(fp32.base);
    ops::Gradient expected_base = fresh_gradient(fp32.base);
    for (int contribution = 0; contribution < 2; ++contribution) {
      fp32.deltas.copy_(convolution.deltas);
      EXPECT_LT(relative_error(
                    ops::block_convolution_backward(*fused, grad_out, x, convolution, base),
                    ops::block_convolution_backward(*reference, to_fp32(grad_out), to_fp32(x), fp32, expected_base)),
                kBf16Tolerance);
      EXPECT_LT(relative_error(convolution.deltas, fp32.deltas), kBf16Tolerance);
      EXPECT_LT(relative_error(base.sum, expected_base.sum), kFp32Tolerance);
    }
    EXPECT_TRUE(sides.select(1, 0).equal(other_side));
  }
}

}  // namespace
}  // namespace blockdraft::testing
