// cuBLASLt is column-major, so it computes out^T = right left^T: its A is our right operand, and its B our left.
#include "ops/gemm/cublas.h"

#ifdef BLOCKDRAFT_CUDA

#include <algorithm>
#include <array>
#include <numeric>
#include <span>

#include <ATen/cuda/CUDAContextLight.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>
#include <c10/cuda/CUDAGuard.h>
#include <cublasLt.h>

#include "base/arithmetic.h"
#include "base/error.h"
#include "ops/gemm/capabilities.h"
#include "ops/noise.h"

namespace blockdraft::ops {
namespace {

constexpr int kCandidates = 8;
constexpr uint64_t kMaxWorkspaceBytes = 32 << 20;
constexpr int64_t kFewRows = 64;

constexpr int64_t kEvictionBytes = 128 << 20;  // more than any GPU's cache
constexpr int64_t kTrialFlops = 2'000'000'000'000;
constexpr int64_t kMostTrialRepeats = 128;
constexpr int64_t kMostNoiseBytes = 640 << 20;

void check(cublasStatus_t status) {
  TORCH_CHECK(status == CUBLAS_STATUS_SUCCESS, "cuBLASLt: ", cublasLtGetStatusString(status));
}

cudaDataType type_of(const Tensor& tensor) {
  if (tensor.scalar_type() == at::kFloat8_e4m3fn) return CUDA_R_8F_E4M3;
  if (tensor.scalar_type() == at::kFloat) return CUDA_R_32F;
  if (tensor.scalar_type() == at::kHalf) return CUDA_R_16F;
  TORCH_CHECK(tensor.scalar_type() == at::kBFloat16, "A GEMM cannot take ", tensor.scalar_type());
  return CUDA_R_16BF;
}

/// Whether its thread blocks work alone, or in clusters of one row or column.
bool has_flat_clusters(const cublasLtMatmulAlgo_t& algorithm) {
  constexpr std::array kFlat{CUBLASLT_CLUSTER_SHAPE_AUTO,  CUBLASLT_CLUSTER_SHAPE_1x1x1, CUBLASLT_CLUSTER_SHAPE_2x1x1,
                             CUBLASLT_CLUSTER_SHAPE_1x2x1, CUBLASLT_CLUSTER_SHAPE_4x1x1, CUBLASLT_CLUSTER_SHAPE_1x4x1};
  uint16_t shape = 0;
  size_t written = 0;
  check(cublasLtMatmulAlgoConfigGetAttribute(&algorithm, CUBLASLT_ALGO_CONFIG_CLUSTER_SHAPE_ID, &shape, sizeof(shape),
                                             &written));
  return std::ranges::find(kFlat, shape) != kFlat.end();
}

/// A matrix, or a batch of them, as it lies in memory.
struct Layout {
  explicit Layout(const Tensor& matrix) : transposed(matrix.stride(-1) != 1) {
    const Tensor stored = transposed ? matrix.mT() : matrix;
    TORCH_CHECK(stored.stride(-1) == 1, "A GEMM takes contiguous rows or columns");
    const int64_t stride = std::max(stored.stride(-2), stored.size(-1));
    check(cublasLtMatrixLayoutInit(&description, type_of(stored), stored.size(-1), stored.size(-2), stride));
    alignment = std::gcd(reinterpret_cast<uintptr_t>(stored.data_ptr()) | stride * stored.itemsize(), 16U);
    if (stored.dim() == 2 || stored.size(0) == 1) return;
    set(CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, static_cast<int32_t>(stored.size(0)));
    set(CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, stored.stride(0));
    alignment = std::gcd(stored.stride(0) * stored.itemsize(), alignment);
  }

  template <class T>
  void set(cublasLtMatrixLayoutAttribute_t attribute, T value) {
    check(cublasLtMatrixLayoutSetAttribute(&description, attribute, &value, sizeof(T)));
  }

  std::string key() const { return concat(transposed ? "t" : "n", alignment); }

  bool transposed;
  uint32_t alignment = 0;  // bytes
  cublasLtMatrixLayoutOpaque_t description{};
};

class Plan {
 public:
  Plan(const Backend& backend, const Gemm& problem, int candidates)
      : problem_(problem), right_(problem.right.values), left_(problem.left.values), out_(problem.out) {
    check(cublasLtMatmulDescInit(&operation_, CUBLAS_COMPUTE_32F, CUDA_R_32F));
    set(CUBLASLT_MATMUL_DESC_TRANSA, right_.transposed ? CUBLAS_OP_N : CUBLAS_OP_T);
    set(CUBLASLT_MATMUL_DESC_TRANSB, left_.transposed ? CUBLAS_OP_T : CUBLAS_OP_N);
    if (problem.bias.defined()) {
      TORCH_CHECK(problem.bias.dtype() == problem.out.dtype() && problem.bias.is_contiguous());
      set(CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS);
      set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, problem.bias.data_ptr());
    }
    if (problem.left.scaling != Scaling::kNone) set_scales();
    find_candidates(candidates);
    if (!flattens_clusters(backend.info().capability)) return;
    for (cublasLtMatmulHeuristicResult_t& candidate : std::span(candidates_).first(found_)) flatten_clusters(candidate);
  }

  int candidates() const { return found_; }

  /// The tuner's key: all that the list of candidates depends on. Caches and checkpoints store it, so its words are
  /// fixed.
  std::string key() const {
    const Tensor& left = problem_.left.values;
    return concat("product ", problem_.out.size(0), "x", problem_.out.size(1), "x", left.size(1), " ", left.dtype(),
                  " ", problem_.out.dtype(), " ", left_.key(), right_.key(), out_.key(),
                  problem_.bias.defined() ? " bias" : "", problem_.left.scaling == Scaling::kBlocks ? " blocks" : "",
                  fast_sums() ? " fast" : "");
  }

  /// Runs one candidate on `operands`, which must be laid out as those that were planned for.
  cublasStatus_t run(int candidate, const Gemm& operands) {
    return run(candidate, operands, /*alpha=*/1, /*beta=*/operands.accumulate ? 1 : 0, operands.out);
  }

  /// The same, for out = alpha left right^T + beta addend.
  cublasStatus_t run(int candidate, const Gemm& operands, float alpha, float beta, const Tensor& addend) {
    const Tensor& out = operands.out;
    const cublasLtMatmulHeuristicResult_t& choice = candidates_[candidate];
    const Tensor workspace = at::empty({static_cast<int64_t>(choice.workspaceSize)}, out.options().dtype(at::kByte));
    return cublasLtMatmul(handle_, &operation_, &alpha, operands.right.values.data_ptr(), &right_.description,
                          operands.left.values.data_ptr(), &left_.description, &beta, addend.data_ptr(),
                          &out_.description, out.data_ptr(), &out_.description, &choice.algo, workspace.data_ptr(),
                          choice.workspaceSize, c10::cuda::getCurrentCUDAStream());
  }

 private:
  template <class T>
  void set(cublasLtMatmulDescAttributes_t attribute, T value) {
    check(cublasLtMatmulDescSetAttribute(&operation_, attribute, static_cast<const void*>(&value), sizeof(T)));
  }

  bool fast_sums() const { return problem_.fast_sums && problem_.left.scaling == Scaling::kRows; }

  void set_scales() {
    const bool by_rows = problem_.left.scaling == Scaling::kRows;
    const auto rows = CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F;
    set(CUBLASLT_MATMUL_DESC_A_SCALE_MODE, by_rows ? rows : CUBLASLT_MATMUL_MATRIX_SCALE_BLK128x128_32F);
    set(CUBLASLT_MATMUL_DESC_B_SCALE_MODE, by_rows ? rows : CUBLASLT_MATMUL_MATRIX_SCALE_VEC128_32F);
    set(CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, problem_.right.scales.data_ptr());
    set(CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, problem_.left.scales.data_ptr());
    set(CUBLASLT_MATMUL_DESC_FAST_ACCUM, static_cast<int8_t>(fast_sums()));
  }

  void find_candidates(int wanted) {
    cublasLtMatmulPreferenceOpaque_t preference{};
    check(cublasLtMatmulPreferenceInit(&preference));
    const auto prefer = [&](cublasLtMatmulPreferenceAttributes_t attribute, auto value) {
      check(cublasLtMatmulPreferenceSetAttribute(&preference, attribute, &value, sizeof(value)));
    };
    prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, kMaxWorkspaceBytes);
    // Split sums meet in the workspace, in fp32 and in a fixed order.
    prefer(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, right_.alignment);
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, left_.alignment);
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, out_.alignment);
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, out_.alignment);
    const cublasStatus_t status =
        cublasLtMatmulAlgoGetHeuristic(handle_, &operation_, &right_.description, &left_.description, &out_.description,
                                       &out_.description, &preference, wanted, candidates_.data(), &found_);
    if (status == CUBLAS_STATUS_NOT_SUPPORTED) {
      found_ = 0;
      return;
    }
    TORCH_CHECK(status == CUBLAS_STATUS_SUCCESS, "cuBLASLt cannot plan the ", key(), ": ",
                cublasLtGetStatusString(status));
  }

  /// In a cluster of several rows and columns, some thread blocks exit while others still signal each other. Such a
  /// kernel of cuBLAS 13.1 faults now and then if processes take turns on the GPU.
  void flatten_clusters(cublasLtMatmulHeuristicResult_t& candidate) {
    if (has_flat_clusters(candidate.algo)) return;
    for (const uint16_t shape :
         {CUBLASLT_CLUSTER_SHAPE_2x1x1, CUBLASLT_CLUSTER_SHAPE_1x2x1, CUBLASLT_CLUSTER_SHAPE_1x1x1}) {
      cublasLtMatmulAlgo_t flat = candidate.algo;
      check(cublasLtMatmulAlgoConfigSetAttribute(&flat, CUBLASLT_ALGO_CONFIG_CLUSTER_SHAPE_ID, &shape, sizeof(shape)));
      cublasLtMatmulHeuristicResult_t checked{};
      const cublasStatus_t status =
          cublasLtMatmulAlgoCheck(handle_, &operation_, &right_.description, &left_.description, &out_.description,
                                  &out_.description, &flat, &checked);
      if (status != CUBLAS_STATUS_SUCCESS || checked.workspaceSize > kMaxWorkspaceBytes) continue;
      candidate.algo = flat;
      candidate.workspaceSize = checked.workspaceSize;
      return;
    }
  }

  const Gemm& problem_;
  cublasLtHandle_t handle_ = at::cuda::getCurrentCUDABlasLtHandle();
  Layout right_;
  Layout left_;
  Layout out_;
  cublasLtMatmulDescOpaque_t operation_{};
  std::array<cublasLtMatmulHeuristicResult_t, kCandidates> candidates_{};
  int found_ = 0;
};

/// Irregular values laid out as `matrix`, or `matrix` itself if a copy would take much memory.
Tensor noise_like(const Tensor& matrix) {
  const int64_t span = std::max(matrix.size(0) * matrix.stride(0), matrix.size(1) * matrix.stride(1));
  if (span * matrix.element_size() > kMostNoiseBytes) return matrix;
  return noise({span}, matrix.options()).as_strided(matrix.sizes(), matrix.strides());
}

/// Runs the tuner's candidates under realistic conditions. Large GEMMs hold the GPU at its power limit, where
/// candidates rank differently than in a short burst or on a warm-up's zeros, so they are repeated on noise. In
/// decoding no weight is in the L2 cache, so GEMMs of few rows flush it first.
class Trial {
 public:
  explicit Trial(const Gemm& problem) : operands_(problem) {
    const Tensor& out = problem.out;
    if (std::exchange(operands_.accumulate, false)) operands_.out = out.new_empty_strided(out.sizes(), out.strides());
    if (out.size(0) <= kFewRows) {
      evictor_ = at::zeros({kEvictionBytes / 4}, out.options().dtype(at::kFloat));
      return;
    }
    repeats_ = ceil_div(kTrialFlops, 2 * out.numel() * problem.left.values.size(1));
    if (repeats_ > kMostTrialRepeats) {  // too small to reach the limit
      repeats_ = 1;
      return;
    }
    operands_.left.values = noise_like(problem.left.values);
    if (problem.right.values.stride(1) != 1) operands_.right.values = noise_like(problem.right.values);
  }

  /// Calls `attempt` with the trial's operands, and returns false if it fails.
  bool run(const std::function<bool(const Gemm&)>& attempt) const {
    if (evictor_.defined()) evictor_.sum();
    for (int64_t repeat = 0; repeat < repeats_; ++repeat) {
      if (!attempt(operands_)) return false;
    }
    return true;
  }

 private:
  Gemm operands_;
  Tensor evictor_;
  int64_t repeats_ = 1;
};

/// Records that the caller is about to take its reference implementation, which also keeps the work out of graphs.
void report_no_algorithm(const Backend& backend, const Plan& plan) {
  backend.fuses("linear", /*supports=*/false);
  TORCH_WARN_ONCE("cuBLASLt has no algorithm for the ", plan.key(), " on the ", backend.info().name,
                  ". Such products run in plain ATen and outside CUDA graphs, which is slower.");
}

}  // namespace

bool cublas_gemm(const Backend& backend, const Gemm& problem, const std::function<void()>& alternative) {
  TORCH_CHECK(problem.out.stride(1) == 1);
  const c10::cuda::CUDAGuard guard(backend.device());
  const int64_t rows = problem.out.size(0);
  const bool recurs = rows <= kFewRows || rows % kRowGrain == 0;
  Plan plan(backend, problem, recurs ? kCandidates : 1);
  if (plan.candidates() == 0) {
    alternative ? alternative() : report_no_algorithm(backend, plan);
    return static_cast<bool>(alternative);
  }
  if (!recurs) {
    check(plan.run(0, problem));
    return true;
  }
  const int alternatives = alternative ? 1 : 0;
  const auto attempt = [&](int candidate, const Gemm& operands) {
    if (candidate >= alternatives) return plan.run(candidate - alternatives, operands);
    alternative();
    return CUBLAS_STATUS_SUCCESS;
  };
  std::optional<Trial> trial;
  const int fastest =
      backend.tune(plan.key() + (alternative ? " rivalled" : ""), alternatives + plan.candidates(), [&](int candidate) {
        if (!trial) trial.emplace(problem);
        return trial->run([&](const Gemm& operands) { return attempt(candidate, operands) == CUBLAS_STATUS_SUCCESS; });
      });
  check(attempt(fastest, problem));
  return true;
}

bool cublas_batched_gemm(const Backend& backend, const BatchedGemm& problem) {
  const Tensor& addend = problem.addend.defined() ? problem.addend : problem.out;
  TORCH_CHECK(problem.out.stride(2) == 1 && Layout(addend).alignment >= Layout(problem.out).alignment);
  const c10::cuda::CUDAGuard guard(backend.device());
  const Gemm operands{.left = {problem.left}, .right = {problem.right}, .out = problem.out};
  Plan plan(backend, operands, 1);
  if (plan.candidates() == 0) {
    report_no_algorithm(backend, plan);
    return false;
  }
  check(plan.run(0, operands, static_cast<float>(problem.alpha), static_cast<float>(problem.beta), addend));
  return true;
}

}  // namespace blockdraft::ops

#else

bool blockdraft::ops::cublas_gemm(const Backend& /*backend*/, const Gemm& /*problem*/,
                                  const std::function<void()>& /*alternative*/) {
  TORCH_CHECK(false, "This build has no CUDA");
}

bool blockdraft::ops::cublas_batched_gemm(const Backend& /*backend*/, const BatchedGemm& /*problem*/) {
  TORCH_CHECK(false, "This build has no CUDA");
}

#endif
