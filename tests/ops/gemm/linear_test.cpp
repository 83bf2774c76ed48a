#include "ops/gemm/linear.h"

#include <future>
#include <mutex>

#include "base/graph.h"
#include "ops/dense_support.h"
#include "ops/gemm/gemm.h"
#include "ops/rowwise/norm.h"
#include "ops/rowwise/swiglu.h"

namespace blockdraft::testing {
namespace {

using at::Tensor;
using Case = std::array<int64_t, 3>;  // rows, in, out

TEST(Linear, MatchesAutograd) {
  const Tensor x = leaf({5, 7});
  const Tensor weight = leaf({3, 7});
  const ops::Linear layer{weight.detach(), at::randn({3})};
  const Tensor grad_out = at::randn({5, 3});
  const Tensor out = at::linear(x, weight, layer.bias);
  out.backward(grad_out);

  ops::Gradient gradient = fresh_gradient(weight);
  for (int i = 0; i < 2; ++i) ops::linear_weight_gradient(*cpu_fp32(), grad_out, x.detach(), gradient);
  EXPECT_LT(relative_error(ops::linear(*cpu_fp32(), x.detach(), layer), out), kFp32Tolerance);
  EXPECT_LT(relative_error(ops::linear_backward(*cpu_fp32(), grad_out, layer), x.grad()), kFp32Tolerance);
  EXPECT_LT(relative_error(gradient.sum, 2 * weight.grad()), kFp32Tolerance);
}

TEST(Linear, IsDenseInTheShapeOfItsWeightByDefault) {
  constexpr auto kDense = ops::WeightFormat::kDense;
  EXPECT_EQ(ops::Linear{at::zeros({3, 7})}.format, (ops::WeightFormat{kDense, 3, 7}));
  EXPECT_EQ(ops::Linear{at::zeros({6, 1, 4})}.format, (ops::WeightFormat{kDense, 6, 4}));
  EXPECT_EQ(ops::Linear{at::zeros({5})}.format, (ops::WeightFormat{kDense, 5, 1}));
  EXPECT_EQ(ops::Linear{}.format, (ops::WeightFormat{kDense, 0, 0}));
}

TEST(Linear, KeepsTheScalingOfAQuantisedWeight) {
  const Tensor codes = at::randn({256, 128}).to(at::kFloat8_e4m3fn);
  const Tensor x = at::randn({2, 128});
  const auto expect_layer = [&](const ops::Operand& weight, ops::WeightFormat::Encoding encoding, const Tensor& dense) {
    const ops::Linear layer = ops::Linear::from(weight);
    EXPECT_EQ(layer.format, (ops::WeightFormat{encoding, 256, 128}));
    EXPECT_EQ(layer.operand().scaling, weight.scaling);
    EXPECT_EQ(layer.input_scaling(100), weight.scaling);
    EXPECT_LT(relative_error(ops::linear(*cpu_fp32(), x, layer), at::linear(x, dense)), kFp32Tolerance);
  };
  const Tensor of_rows = at::rand({256});
  expect_layer({codes, of_rows, ops::Scaling::kRows}, ops::WeightFormat::kFp8Rows,
               to_fp32(codes) * of_rows.unsqueeze(1));
  const Tensor of_blocks = at::rand({2, 1});
  expect_layer({codes, ops::arrange_block_scales(of_blocks), ops::Scaling::kBlocks}, ops::WeightFormat::kFp8Blocks,
               to_fp32(codes) * at::kron(of_blocks, at::ones({128, 128})));
}

TEST(Linear, RefusesFp8CodesThatAreDeclaredDense) {
  const ops::Linear layer{.weight = at::randn({16, 16}).to(at::kFloat8_e4m3fn), .scales = at::rand({16})};
  try {
    ops::linear(*cpu_fp32(), at::randn({2, 16}), layer);
    ADD_FAILURE() << "The scales were ignored";
  } catch (const c10::Error& error) {
    EXPECT_TRUE(error.msg().find("must have a scaling") != std::string::npos) << error.msg();
  }
}

class LinearKernel : public DenseKernelTest {
 protected:
  void check(const ops::Backend& backend, Case shape, double tolerance) const {
    const auto [rows, in, out] = shape;
    SCOPED_TRACE(concat(rows, " x ", in, " -> ", out, backend.may_use_hopper() ? " on Hopper" : ""));
    const Tensor x = random({rows, in + 8}).narrow(1, 8, in);
    const Tensor grad_out = random({rows, out + 16}).narrow(1, 0, out);
    const Tensor weight = random({out, in});
    for (const Tensor& bias : {Tensor(), random({out}, 4)}) {
      const Tensor result = ops::linear(backend, x, ops::in_precision(backend, {weight, bias}));
      EXPECT_LT(relative_error(result, ops::linear(*reference, to_fp32(x), {to_fp32(weight), to_fp32(bias)})),
                tolerance);
    }
    EXPECT_LT(relative_error(ops::linear_backward(backend, grad_out, {weight}), to_fp32(grad_out).mm(to_fp32(weight))),
              tolerance);
    ops::Gradient gradient = fresh_gradient(weight);
    for (int contributions = 1; contributions <= 2; ++contributions) {
      ops::linear_weight_gradient(backend, grad_out, x, gradient);
      const bool sums_in_fp32 = device.is_cuda() && backend.precision() == ops::Precision::kBf16;
      EXPECT_LT(relative_error(gradient.sum, contributions * to_fp32(grad_out).t().mm(to_fp32(x))),
                sums_in_fp32 ? kFp32Tolerance : tolerance);
    }
    check_saved(backend, x, weight, grad_out, tolerance);
  }

  void check_saved(const ops::Backend& backend, const Tensor& x, const Tensor& weight, const Tensor& grad_out,
                   double tolerance) const {
    ops::SavedLinear saved;
    ops::Gradient gradient = fresh_gradient(weight);
    EXPECT_LT(relative_error(ops::linear_and_save(backend, x, weight, saved), to_fp32(x).mm(to_fp32(weight).t())),
              tolerance);
    EXPECT_LT(relative_error(ops::saved_linear_backward(backend, grad_out, weight, saved, gradient),
                             to_fp32(grad_out).mm(to_fp32(weight))),
              tolerance);
    EXPECT_LT(relative_error(gradient.sum, to_fp32(grad_out).t().mm(to_fp32(x))), tolerance);
  }
};

TEST_F(LinearKernel, MatchesFp32) {
  for (const Case shape :
       cases<Case>({{1, 8, 1}, {3, 37, 5}, {17, 64, 96}},
                   {{1, 2048, 1024}, {5, 512, 1}, {256, 576, 1003}, {1001, 1024, 520}, {2048, 2048, 2048}})) {
    check(*fused, shape, kBf16Tolerance);
  }
}

TEST_F(LinearKernel, Fp8StaysClose) {
  if (!computes_fp8()) GTEST_SKIP() << "needs a GPU with FP8";
  for (const ops::Kernels kernels : {ops::Kernels::kAuto, ops::Kernels::kPortable}) {
    const auto backend = make_backend(device, ops::Precision::kFp8, kernels);
    EXPECT_EQ(ops::in_precision(*backend, {random({32, 48})}).input_scaling(100), ops::Scaling::kRows);
    EXPECT_EQ(ops::in_precision(*backend, {random({24, 48})}).input_scaling(100), ops::Scaling::kNone);
    for (const Case shape :
         cases<Case>({{1, 64, 128}, {37, 48, 80}, {9, 40, 24}},
                     {{256, 576, 1536}, {1001, 17408, 256}, {17, 5120, 1024}, {333, 896, 1152}, {1930, 4096, 6144}})) {
      check(*backend, shape, kFp8Tolerance);
    }
  }
}

TEST_F(LinearKernel, Fp8GradientsStayCloseWhenRowsAndChannelsDifferInSize) {
  if (!computes_fp8()) GTEST_SKIP() << "needs a GPU with FP8";
  const auto backend = make_backend(device, ops::Precision::kFp8);
  const auto uneven = [&](int64_t width) {
    return random({301, width}).mul_(random({301, 1}, 2).exp()).mul_(random({width}, 0.5).exp());
  };
  const Tensor x = uneven(272);
  const Tensor grad_out = uneven(96).mul_(1e-6);
  grad_out.slice(0, 250).zero_();  // padding, whose inputs are large
  x.slice(0, 250).mul_(1e4);
  const Tensor weight = random({96, 272});
  ops::SavedLinear saved;
  ops::Gradient gradient = fresh_gradient(weight);
  ops::linear_and_save(*backend, x, weight, saved);
  ops::saved_linear_backward(*backend, grad_out, weight, saved, gradient);
  const Tensor expected = to_fp32(grad_out).t().mm(to_fp32(x));
  for (const int64_t dim : {0, 1}) {
    EXPECT_LT(((gradient.sum - expected).norm(2, dim) / expected.norm(2, dim)).max().item<double>(), 0.15);
  }

  for (const double fault : {std::numeric_limits<double>::infinity(), std::numeric_limits<double>::quiet_NaN()}) {
    grad_out[7][3] = fault;
    gradient = fresh_gradient(weight);
    ops::saved_linear_backward(*backend, grad_out, weight, saved, gradient);
    EXPECT_FALSE(gradient.sum.isfinite().all().item<bool>()) << "so that the step is skipped";
  }
}

TEST_F(LinearKernel, MultipliesBlockScaledWeights) {
  if (device.is_cuda() && !ops::multiplies_blocks(*fused)) GTEST_SKIP() << "needs a GPU with FP8";
  for (const auto& [rows, in, out] :
       cases<Case>({{1, 128, 128}, {9, 2176, 256}, {18, 384, 256}, {20, 256, 384}, {131, 640, 128}},
                   {{256, 640, 1152}, {1001, 5120, 384}, {1100, 128, 256}})) {
    SCOPED_TRACE(concat(rows, " x ", in, " -> ", out));
    const Tensor x = random({rows, in}).mul_(random({in}).exp());
    const Tensor codes = random({out, in}, 50).to(at::kFloat8_e4m3fn);
    const Tensor scales = at::rand({out / 128, in / 128}, device);
    const Tensor weight = to_fp32(codes) * at::kron(scales, at::ones({128, 128}, device));
    const ops::Operand in_blocks{codes, ops::arrange_block_scales(scales), ops::Scaling::kBlocks};
    const Tensor rounded =
        ops::is_skinny(rows, in) ? to_fp32(x) : ops::dequantise(ops::quantise(*fused, x, ops::Scaling::kBlocks));
    for (const Tensor& bias : {Tensor(), random({out}, 500)}) {
      const Tensor expected = ops::linear(*reference, rounded, {weight, to_fp32(bias)});
      for (const ops::SharedBackend& backend : {fused, portable}) {
        const Tensor result = ops::linear(*backend, x, ops::Linear::from(in_blocks, bias));
        EXPECT_LT(relative_error(result, expected), kBf16Tolerance) << (backend == fused ? "auto" : "portable");
      }
    }
  }
}

TEST_F(LinearKernel, AddsToASumInEveryFormat) {
  if (!fused->may_use_hopper()) GTEST_SKIP() << "needs Hopper";
  for (const auto& [rows, in, out] : cases<Case>({{20, 128, 256}}, {{4096, 6144, 5120}, {1027, 4096, 4096}})) {
    const Tensor x = random({rows, in});
    const Tensor weight = random({out, in}, 1 / std::sqrt(in));
    const ops::Operand blocks{random({out, in}).to(at::kFloat8_e4m3fn),
                              ops::arrange_block_scales(random({out / 128, in / 128}, 1 / std::sqrt(in))),
                              ops::Scaling::kBlocks};
    for (const ops::Operand& operand : {ops::Operand{weight}, ops::quantise(*fused, weight), blocks}) {
      const ops::Linear layer = ops::Linear::from(operand);
      const Tensor sum = random({rows, out});
      const Tensor expected = to_fp32(sum) + ops::linear(*fused, x, layer);
      ops::add_linear(*fused, x, layer, sum);
      EXPECT_LT(relative_error(sum, expected), kBf16Tolerance)
          << rows << " rows, scaling " << static_cast<int>(operand.scaling);
    }
  }
}

TEST_F(LinearKernel, FewRowsGiveTheSameBitsAloneAndTogether) {
  for (const auto& backend : {fused, portable}) backend->tuner()->freeze();  // which leaves the library out
  for (const auto& [rows, in, out] :
       cases<Case>({{2, 64, 1}, {8, 2112, 40}, {13, 576, 49}, {16, 1088, 64}, {5, 1216, 267}},
                   {{16, 17408, 5120}, {3, 5120, 34816}})) {
    const Tensor x = random({rows, in + 8}).narrow(1, 8, in);
    const ops::Linear layer{random({out, in}).mul_(random({out, in}).exp()), random({out})};
    const ops::Operand quantised = ops::quantise(*fused, layer.weight);
    for (const ops::Linear& held : {layer, ops::Linear::from(quantised, layer.bias)}) {
      SCOPED_TRACE(concat(rows, " x ", in, " -> ", out, " in ", held.weight.dtype()));
      EXPECT_LT(relative_error(ops::linear(*portable, x, held), ops::linear(*fused, x, held)), 0x1p-8);
      const Tensor result = ops::linear(*fused, x, held);
      EXPECT_LT(relative_error(result, at::linear(to_fp32(x), ops::dequantise(held.operand()), to_fp32(held.bias))),
                0x1p-8);
      EXPECT_TRUE(ops::linear(*fused, x.slice(0, -1), held).equal(result.slice(0, -1)));
    }
  }
}

TEST_F(LinearKernel, KernelsThatStartEarlyWaitForTheirInputs) {
  if (device.is_cpu()) GTEST_SKIP() << "needs a GPU";
  const ops::Linear up{.weight = random({8192, 2048}, 0.03), .frozen = true};
  const ops::Linear down{.weight = random({2048, 4096}, 0.02), .frozen = true};
  const ops::Norm norm{.weight = random({2048})};
  const Tensor x = random({5, 2048});
  const auto through_layers = [&](const auto& finished) {
    Tensor stream = x;
    for (int layer = 0; layer < 50; ++layer) {
      const Tensor normed = finished(ops::add_rms_norm(*fused, stream, x, norm).out);
      const Tensor activated = finished(ops::swiglu(*fused, finished(ops::linear(*fused, normed, up))));
      stream = finished(ops::linear(*fused, activated, down));
    }
    return stream;
  };
  const Tensor expected = through_layers([&](const Tensor& result) {
    synchronize(current_stream(device));
    return result;
  });
  const c10::StreamGuard guard(new_stream(device));
  const Tensor out = x.new_empty(x.sizes());
  Graph graph(
      [&](const Graph::Pause& /*pause*/) { out.copy_(through_layers([](const Tensor& result) { return result; })); });
  graph.capture(new_graph_pool(device));
  for (int run = 0; run < 20; ++run) {
    graph.run();
    ASSERT_TRUE(out.equal(expected));
  }
}

TEST_F(LinearKernel, ThreadsLaunchGraphsWithTheSameBits) {
  if (device.is_cpu()) GTEST_SKIP() << "needs a GPU";
  const Tensor x = random({32, 32768});  // deep and narrow, so that sums are split over a workspace
  const ops::Linear layer{random({64, 32768})};
  synchronize(current_stream(device));
  std::mutex capturing;
  const auto work = [&] {
    const c10::StreamGuard guard(new_stream(device));
    const Tensor out = x.new_empty({32, 64});
    Graph graph([&](const Graph::Pause& /*pause*/) { out.copy_(ops::linear(*fused, x, layer)); });
    graph.run();
    {
      const std::scoped_lock lock(capturing);
      graph.capture(new_graph_pool(device));
    }
    out.zero_();
    for (int i = 0; i < 20; ++i) graph.run();
    return out.cpu();
  };
  std::vector<std::future<Tensor>> results(4);
  for (auto& result : results) result = std::async(std::launch::async, work);
  for (const auto& result : results) result.wait();
  const Tensor expected = ops::linear(*fused, x, layer).cpu();
  for (auto& result : results) EXPECT_TRUE(result.get().equal(expected));
}

}  // namespace
}  // namespace blockdraft::testing
