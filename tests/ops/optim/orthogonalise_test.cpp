#include "ops/optim/orthogonalise.h"

#include "ops/dense_support.h"

namespace blockdraft::testing {
namespace {

using at::Tensor;
using Shape = std::pair<int64_t, int64_t>;

/// The rounding of a matrix of low rank adds small singular values, which the iterations enlarge as they do any.
constexpr double kFp16Tolerance = 0.16;

Tensor through_quintics(Tensor values) {
  for (const auto& [linear, cubic, quintic] : ops::kNewtonSchulz) {
    values = values * linear + values.pow(3) * cubic + values.pow(5) * quintic;
  }
  return values;
}

/// What the iterations give in exact arithmetic.
Tensor by_svd(const Tensor& matrix) {
  const auto [left, values, right] = at::linalg_svd(matrix.cpu().to(at::kDouble), /*full_matrices=*/false);
  return (left * through_quintics(values / values.norm(4))).mm(right);
}

/// Noise, and what gradients are like: singular values that fall steeply, outlying channels, and a low rank.
std::vector<Tensor> hard_matrices(int64_t rows, int64_t columns) {
  const int64_t order = std::min(rows, columns);
  const auto falling = [&](double power) {
    return (at::randn({rows, order}) * at::arange(1, order + 1).pow(-power)).mm(at::randn({order, columns}));
  };
  const Tensor outliers = falling(0.5) * at::randn({rows, 1}).mul(2).exp() * at::randn({columns}).mul(2).exp();
  return {at::randn({rows, columns}) * 1e-6, falling(1) * 1e6, outliers, falling(3)};
}

std::vector<Tensor> orthogonalised(const ops::Backend& backend, std::vector<Tensor> matrices, double factor = 1) {
  for (Tensor& matrix : matrices) matrix = matrix.to(backend.device()).clone();
  const int64_t elements = ops::orthogonalise_scratch_elements(matrices[0].size(0), matrices[0].size(1));
  ops::orthogonalise(backend, matrices, factor,
                     at::full({std::ssize(matrices) * elements}, NAN,
                              backend.tensor_options().dtype(ops::orthogonalise_dtype(backend))));
  return matrices;
}

void expect_as_by_svd(const ops::Backend& backend, const std::vector<Shape>& shapes, double tolerance) {
  at::manual_seed(0);
  for (const auto& [rows, columns] : shapes) {
    const std::vector<Tensor> matrices = hard_matrices(rows, columns);
    const std::vector<Tensor> results = orthogonalised(backend, matrices, 3);
    for (size_t index = 0; index < matrices.size(); ++index) {
      EXPECT_LT(relative_error(results[index], by_svd(matrices[index]) * 3), tolerance)
          << rows << "x" << columns << ", matrix " << index;
    }
  }
}

TEST(Orthogonalise, QuinticsBringAWideRangeNearOneEvenAfterRounding) {
  const Tensor values = at::logspace(std::log10(0.0025), std::log10(1.015), 10000, 10, at::kDouble);
  const Tensor results = through_quintics(values);
  EXPECT_GT(results.min().item<double>(), 0.65);
  EXPECT_LT(results.max().item<double>(), 1.18);

  Tensor usual = values;
  for (int count = 0; count < 5; ++count) usual = usual * 3.4445 - usual.pow(3) * 4.775 + usual.pow(5) * 2.0315;
  EXPECT_NEAR(results.norm().item<double>() / usual.norm().item<double>(), 1, 0.02);
}

TEST(Orthogonalise, MatchesTheSvdInFp32) {
  expect_as_by_svd(*cpu_fp32(), {{7, 30}, {40, 40}, {100, 24}, {264, 600}, {600, 264}}, 1e-3);
}

TEST(Orthogonalise, MatchesTheSvdInFp16WithoutKernels) {
  expect_as_by_svd(*make_backend(at::kCPU, ops::Precision::kBf16, ops::Kernels::kReference),
                   {{60, 60}, {60, 250}, {250, 60}}, kFp16Tolerance);
}

using OrthogonaliseKernel = DenseKernelTest;

TEST_F(OrthogonaliseKernel, MatchesTheSvd) {
  expect_as_by_svd(*fused, cases<Shape>({{64, 64}, {72, 328}, {328, 72}}, {{576, 1536}, {1152, 3072}}), kFp16Tolerance);
}

TEST_F(OrthogonaliseKernel, MatchesReferenceInStrips) {
  for (const auto& [rows, columns] : cases<Shape>({{1032, 1040}}, {{1032, 1032}, {4096, 5120}, {17408, 5120}})) {
    const std::vector<Tensor> matrices{at::randn({rows, columns}, device), at::randn({rows, columns}, device)};
    const std::vector<Tensor> results = orthogonalised(*fused, matrices);
    EXPECT_LT(relative_error(results[1], orthogonalised(*reference, {matrices[1]})[0]), 2e-2);
    if (device.is_cuda()) {
      EXPECT_TRUE(results[0].equal(orthogonalised(*fused, matrices)[0]));
    }
  }
}

TEST_F(OrthogonaliseKernel, StaysBoundedAtRankOneAndNearZero) {
  const Tensor one_element = at::zeros({64, 256});
  one_element[3][5] = 1;
  const Tensor rank_one = at::randn({64, 1}) * at::randn({256});
  const std::vector<Tensor> results =
      orthogonalised(*fused, {at::zeros({64, 256}), at::ones({64, 256}), one_element, rank_one, rank_one * 1e-14});
  EXPECT_EQ(results[0].count_nonzero().item<int64_t>(), 0);
  for (const Tensor& result : results) EXPECT_LT(at::linalg_svdvals(result.cpu()).max().item<double>(), 1.25);
}

}  // namespace
}  // namespace blockdraft::testing
