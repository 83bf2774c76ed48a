// For a wide X with the Gram matrix R = X X^T, an iteration is X <- Z X, where Z = linear I + cubic R + quintic R^2.
// The next Gram matrix is Z R Z, so a run of iterations can work on small square matrices alone, and apply the product
// of its Zs to X once. All those squares are polynomials in R, so they commute and their products are symmetric.
#include "ops/optim/orthogonalise.h"

#include <cmath>

#include <ATen/TensorOperators.h>
#include <ATen/ops/mul.h>

#include "base/arithmetic.h"
#include "kernels/optim/orthogonalise.h"
#include "ops/gemm/batched_gemm.h"
#include "ops/vectors.h"

namespace blockdraft::ops {
namespace {

static_assert(kMaxOrthogonalised == kernels::kMaxOrthogonalisedBatch);

constexpr double kLeastNorm = 1e-7;
/// Every matrix is stored times this, which keeps the elements of a large one out of fp16's subnormal range.
constexpr double kUnit = 256;
constexpr int64_t kSquares = 4;

constexpr int64_t kIterations = std::ssize(kNewtonSchulz);
/// Each iteration multiplies R's rounding errors by about 16, so R is soon made anew. Even in fp32 a run of four errs
/// by 6% on an ill-conditioned matrix.
constexpr int64_t kLongestRun = 2;

/// A symmetric product is computed in strips of rows, each from the diagonal rightwards. Thinner strips would save more
/// FLOPs, but fill the machine less.
constexpr int64_t kMostStrips = 8;
constexpr int64_t kThinnestFp16Strip = 512;
constexpr int64_t kThinnestFp32Strip = 128;

/// How one shape is iterated. It depends on nothing else, so neither does the result.
class Method {
 public:
  Method(int64_t rows, int64_t columns, at::ScalarType dtype)
      : narrow_(std::min(rows, columns)), wide_(std::max(rows, columns)) {
    const int64_t thinnest = dtype == at::kHalf ? kThinnestFp16Strip : kThinnestFp32Strip;
    const int64_t strips = std::clamp<int64_t>(narrow_ / thinnest, 1, kMostStrips);
    strip_rows_ = round_up(ceil_div(narrow_, strips), kernels::kMirrorTile);
    run_length_ = flops_in_runs_of(kLongestRun) < flops_in_runs_of(1) ? kLongestRun : 1;
  }

  int64_t strip_rows() const { return strip_rows_; }
  int64_t run_length() const { return run_length_; }
  double flops() const { return flops_in_runs_of(run_length_); }

 private:
  double flops_in_runs_of(int64_t length) const {
    int64_t computed = 0;  // elements of a symmetric product
    for (int64_t top = 0; top < narrow_; top += strip_rows_) {
      computed += std::min(strip_rows_, narrow_ - top) * (narrow_ - top);
    }
    const int64_t runs = ceil_div(kIterations, length);
    const int64_t square_products = kIterations + 3 * (kIterations - runs);
    return 2 *
           static_cast<double>(runs * (computed + narrow_ * narrow_) * wide_ + square_products * computed * narrow_);
  }

  int64_t narrow_;
  int64_t wide_;
  int64_t strip_rows_ = 0;
  int64_t run_length_ = 1;
};

kernels::Fp16* halves(const Tensor& tensor) {
  TORCH_CHECK(tensor.scalar_type() == at::kHalf && tensor.is_contiguous());
  return static_cast<kernels::Fp16*>(tensor.data_ptr());
}

class Iteration {
 public:
  Iteration(const Backend& backend, std::span<const Tensor> matrices, const Tensor& scratch)
      : backend_(backend),
        matrices_(matrices),
        batch_(static_cast<int>(matrices.size())),
        rows_(matrices[0].size(0)),
        columns_(matrices[0].size(1)),
        order_(std::min(rows_, columns_)),
        method_(rows_, columns_, scratch.scalar_type()),
        fused_(backend.fuses("muon", order_ % 8 == 0 && std::ranges::all_of(matrices, in_vectors) &&
                                         scratch.storage_offset() % 8 == 0)) {
    int64_t used = 0;
    const auto take = [&](int64_t rows, int64_t columns) {
      const int64_t size = batch_ * rows * columns;
      return scratch.narrow(0, std::exchange(used, used + size), size).view({batch_, rows, columns});
    };
    for (Tensor* stack : {&x_, &next_x_}) *stack = take(rows_, columns_);
    for (Tensor* square : {&gram_, &powers_, &product_, &spare_}) *square = take(order_, order_);
    if (fused_) partials_ = scratch.new_empty({batch_, kernels::kMaxNormPartials}, at::kFloat);
  }

  void run(double factor) {
    stack_normalised();
    for (int64_t done = 0; done < kIterations; done += method_.run_length()) {
      const Tensor wide = is_tall() ? x_.mT() : x_;
      multiply_symmetric(wide, wide, gram_);
      if (done == 0) normalise_by_gram();
      iterate(std::span(kNewtonSchulz).subspan(done, std::min(method_.run_length(), kIterations - done)));
    }
    unstack(factor / kUnit);
  }

 private:
  bool is_tall() const { return rows_ > columns_; }

  /// Z is never formed: a GEMM's addend supplies its multiple of I.
  void iterate(std::span<const Quintic> run) {
    set_powers(run[0]);
    if (run.size() == 1) return apply(powers_, run[0].linear);
    for (size_t index = 1; index < run.size(); ++index) {
      const double linear = run[index - 1].linear;
      multiply_symmetric(gram_, powers_, spare_, linear);
      multiply_symmetric(spare_, powers_, gram_, linear);
      if (index == 1) {
        std::swap(product_, powers_);
        product_.diagonal(0, 1, 2).add_(linear * kUnit);
      }
      set_powers(run[index]);
      multiply_symmetric(product_, powers_, spare_, run[index].linear);
      std::swap(product_, spare_);
    }
    apply(product_, 0);
  }

  void set_powers(const Quintic& step) { multiply_symmetric(gram_, gram_, powers_, step.cubic, step.quintic); }

  /// X <- (square + linear I) X.
  void apply(const Tensor& square, double linear) {
    batched_gemm(backend_, {.left = is_tall() ? x_ : square,
                            .right = is_tall() ? square : x_.mT(),
                            .out = next_x_,
                            .addend = linear == 0 ? Tensor() : x_,
                            .alpha = 1 / kUnit,
                            .beta = linear});
    std::swap(x_, next_x_);
  }

  /// out = alpha left right^T + beta left, which must be symmetric.
  void multiply_symmetric(const Tensor& left, const Tensor& right, const Tensor& out, double beta = 0,
                          double alpha = 1) const {
    const int64_t strip = method_.strip_rows();
    const BatchedGemm whole{left, right, out, beta == 0 ? Tensor() : left, alpha / kUnit, beta};
    if (strip >= order_) return batched_gemm(backend_, whole);
    for (int64_t top = 0; top < order_; top += strip) {
      const Tensor rows = left.slice(1, top, top + strip);
      batched_gemm(backend_, {.left = rows,
                              .right = right.slice(1, top),
                              .out = out.slice(1, top, top + strip).slice(2, top),
                              .addend = beta == 0 ? Tensor() : rows.slice(2, top),
                              .alpha = whole.alpha,
                              .beta = beta});
    }
    mirror(out);
  }

  void mirror(const Tensor& squares) const {
    const int64_t strip = method_.strip_rows();
    if (fused_) {
      return launch(backend_, kernels::MirrorBlocks{.squares = halves(squares),
                                                    .batch = batch_,
                                                    .order = static_cast<int>(order_),
                                                    .block = static_cast<int>(strip)});
    }
    for (int64_t top = strip; top < order_; top += strip) {
      const auto left_of_diagonal = [&](const Tensor& all) { return all.slice(1, top, top + strip).slice(2, 0, top); };
      left_of_diagonal(squares).copy_(left_of_diagonal(squares.mT()));
    }
  }

  void stack_normalised() const {
    if (fused_) {
      return launch(backend_, kernels::StackNormalised{.matrices = pointers(),
                                                       .stack = halves(x_),
                                                       .partials = dense(partials_),
                                                       .norm = kUnit,
                                                       .least_norm = kLeastNorm,
                                                       .batch = batch_,
                                                       .size = rows_ * columns_});
    }
    for (int index = 0; index < batch_; ++index) {
      Tensor x = x_[index];
      at::mul_out(x, matrices_[index], kUnit / matrices_[index].norm().clamp_min(kLeastNorm));
    }
  }

  /// The root of the Gram matrix's norm bounds the largest singular value more tightly than X's own norm does, so the
  /// small ones start larger.
  void normalise_by_gram() const {
    const double least_norm = kUnit / std::sqrt(order_);  // that of any X but one which was too small to normalise
    if (fused_) {
      return launch(backend_, kernels::NormaliseByGram{.gram = halves(gram_),
                                                       .stack = halves(x_),
                                                       .partials = dense(partials_),
                                                       .norm = kUnit,
                                                       .least_norm = static_cast<float>(least_norm),
                                                       .batch = batch_,
                                                       .gram_size = order_ * order_,
                                                       .size = rows_ * columns_});
    }
    const Tensor factors = kUnit / gram_.norm(2, {1, 2}, /*keepdim=*/true, at::kFloat).clamp_min(least_norm);
    gram_.mul_(factors);
    x_.mul_(factors.sqrt());
  }

  void unstack(double factor) const {
    if (fused_) {
      return launch(backend_, kernels::Unstack{.stack = halves(x_),
                                               .matrices = pointers(),
                                               .factor = static_cast<float>(factor),
                                               .batch = batch_,
                                               .size = rows_ * columns_});
    }
    for (int index = 0; index < batch_; ++index) matrices_[index].copy_(x_[index]).mul_(factor);
  }

  kernels::MatrixPointers pointers() const {
    kernels::MatrixPointers all{};
    for (int index = 0; index < batch_; ++index) all[index] = dense(matrices_[index]);
    return all;
  }

  const Backend& backend_;
  std::span<const Tensor> matrices_;
  int batch_;
  int64_t rows_;
  int64_t columns_;
  int64_t order_;  // of the squares
  Method method_;
  bool fused_;

  Tensor x_;  // [batch, rows, columns], as is the next
  Tensor next_x_;
  Tensor gram_;     // [batch, order, order], as are the next three
  Tensor powers_;   // cubic R + quintic R^2
  Tensor product_;  // of the run's Zs
  Tensor spare_;
  Tensor partials_;
};

}  // namespace

int64_t orthogonalise_scratch_elements(int64_t rows, int64_t columns) {
  const int64_t order = std::min(rows, columns);
  return 2 * rows * columns + kSquares * order * order;
}

double orthogonalise_flops(int64_t rows, int64_t columns) { return Method(rows, columns, at::kHalf).flops(); }

void orthogonalise(const Backend& backend, std::span<const Tensor> matrices, double factor, const Tensor& scratch) {
  TORCH_CHECK(!matrices.empty() && std::ssize(matrices) <= kMaxOrthogonalised &&
              scratch.scalar_type() == orthogonalise_dtype(backend));
  for (const Tensor& matrix : matrices) {
    TORCH_CHECK(matrix.dim() == 2 && matrix.sizes() == matrices[0].sizes() && matrix.is_contiguous());
  }
  Iteration(backend, matrices, scratch).run(factor);
}

}  // namespace blockdraft::ops
