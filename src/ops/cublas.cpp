// cuBLASLt is column-major, so it computes out^T = right left^T: its A is our right factor, and its B our left.
#include "ops/cublas.h"

#ifdef BLOCKDRAFT_CUDA

#include <array>
#include <numeric>

#include <ATen/cuda/CUDAContextLight.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>
#include <c10/cuda/CUDAGuard.h>
#include <cublasLt.h>

#include "base/error.h"

namespace blockdraft::ops {
namespace {

constexpr int kCandidates = 6;
constexpr uint64_t kMaxWorkspaceBytes = 32 << 20;
constexpr int64_t kFewRows = 64;
constexpr int64_t kEvictionBytes = 128 << 20;  // more than any card's cache

void check(cublasStatus_t status) {
  TORCH_CHECK(status == CUBLAS_STATUS_SUCCESS, "cuBLASLt: ", cublasLtGetStatusString(status));
}

cudaDataType type_of(const Tensor& tensor) {
  if (tensor.scalar_type() == at::kFloat8_e4m3fn) return CUDA_R_8F_E4M3;
  if (tensor.scalar_type() == at::kFloat) return CUDA_R_32F;
  TORCH_CHECK(tensor.scalar_type() == at::kBFloat16, "A product cannot take ", tensor.scalar_type());
  return CUDA_R_16BF;
}

/// A matrix as it lies in memory.
struct Layout {
  explicit Layout(const Tensor& matrix) : transposed(matrix.stride(1) != 1) {
    const Tensor stored = transposed ? matrix.t() : matrix;
    TORCH_CHECK(stored.stride(1) == 1, "A product takes contiguous rows or columns");
    const int64_t stride = std::max(stored.stride(0), stored.size(1));
    check(cublasLtMatrixLayoutInit(&description, type_of(stored), stored.size(1), stored.size(0), stride));
    alignment = std::gcd(reinterpret_cast<uintptr_t>(stored.data_ptr()) | stride * stored.itemsize(), 16U);
  }

  std::string key() const { return concat(transposed ? "t" : "n", alignment); }

  bool transposed;
  uint32_t alignment = 0;  // bytes
  cublasLtMatrixLayoutOpaque_t description{};
};

class Plan {
 public:
  explicit Plan(const Product& product)
      : product_(product), right_(product.right.values), left_(product.left.values), out_(product.out) {
    check(cublasLtMatmulDescInit(&operation_, CUBLAS_COMPUTE_32F, CUDA_R_32F));
    set(CUBLASLT_MATMUL_DESC_TRANSA, right_.transposed ? CUBLAS_OP_N : CUBLAS_OP_T);
    set(CUBLASLT_MATMUL_DESC_TRANSB, left_.transposed ? CUBLAS_OP_T : CUBLAS_OP_N);
    if (product.bias.defined()) {
      TORCH_CHECK(product.bias.dtype() == product.out.dtype() && product.bias.is_contiguous());
      set(CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS);
      set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, product.bias.data_ptr());
    }
    if (product.left.scaling() != Scaling::kNone) set_scales();
    find_candidates();
  }

  int candidates() const { return found_; }

  /// What the list of candidates depends on.
  std::string key() const {
    const Tensor& left = product_.left.values;
    return concat("product ", product_.out.size(0), "x", product_.out.size(1), "x", left.size(1), " ", left.dtype(),
                  " ", product_.out.dtype(), " ", left_.key(), right_.key(), out_.key(),
                  product_.bias.defined() ? " bias" : "", product_.left.scaling() == Scaling::kBlocks ? " blocks" : "",
                  fast_sums() ? " fast" : "");
  }

  cublasStatus_t run(int candidate, const Tensor& out, bool accumulate) {
    const cublasLtMatmulHeuristicResult_t& choice = candidates_[candidate];
    const Tensor workspace = at::empty({static_cast<int64_t>(choice.workspaceSize)}, out.options().dtype(at::kByte));
    const float alpha = 1;
    const float beta = accumulate ? 1 : 0;
    return cublasLtMatmul(handle_, &operation_, &alpha, product_.right.values.data_ptr(), &right_.description,
                          product_.left.values.data_ptr(), &left_.description, &beta, out.data_ptr(), &out_.description,
                          out.data_ptr(), &out_.description, &choice.algo, workspace.data_ptr(), choice.workspaceSize,
                          c10::cuda::getCurrentCUDAStream());
  }

 private:
  template <class T>
  void set(cublasLtMatmulDescAttributes_t attribute, T value) {
    check(cublasLtMatmulDescSetAttribute(&operation_, attribute, static_cast<const void*>(&value), sizeof(T)));
  }

  bool fast_sums() const { return product_.fast_sums && product_.left.scaling() == Scaling::kRows; }

  void set_scales() {
    const bool by_rows = product_.left.scaling() == Scaling::kRows;
    const auto rows = CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F;
    set(CUBLASLT_MATMUL_DESC_A_SCALE_MODE, by_rows ? rows : CUBLASLT_MATMUL_MATRIX_SCALE_BLK128x128_32F);
    set(CUBLASLT_MATMUL_DESC_B_SCALE_MODE, by_rows ? rows : CUBLASLT_MATMUL_MATRIX_SCALE_VEC128_32F);
    set(CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, product_.right.scales.data_ptr());
    set(CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, product_.left.scales.data_ptr());
    set(CUBLASLT_MATMUL_DESC_FAST_ACCUM, static_cast<int8_t>(fast_sums()));
  }

  void find_candidates() {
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
                                       &out_.description, &preference, kCandidates, candidates_.data(), &found_);
    TORCH_CHECK(status == CUBLAS_STATUS_SUCCESS && found_ > 0, "cuBLASLt has no algorithm for the ", key(), ": ",
                cublasLtGetStatusString(status));
  }

  const Product& product_;
  cublasLtHandle_t handle_ = at::cuda::getCurrentCUDABlasLtHandle();
  Layout right_;
  Layout left_;
  Layout out_;
  cublasLtMatmulDescOpaque_t operation_{};
  std::array<cublasLtMatmulHeuristicResult_t, kCandidates> candidates_{};
  int found_ = 0;
};

int fastest_candidate(const Backend& backend, const Product& product, Plan& plan) {
  const int64_t rows = product.out.size(0);
  if (rows > kFewRows && rows % kFewRows != 0) return 0;  // a prompt's length, which is unlikely to come again
  Tensor out = product.accumulate ? Tensor() : product.out;
  Tensor evictor;
  return backend.tune(plan.key(), plan.candidates(), [&](int candidate) {
    if (!out.defined()) out = product.out.new_empty_strided(product.out.sizes(), product.out.strides());
    if (rows <= kFewRows) {  // decoding finds no weight in the cache
      if (!evictor.defined()) evictor = at::zeros({kEvictionBytes / 4}, out.options().dtype(at::kFloat));
      evictor.sum();
    }
    return plan.run(candidate, out, /*accumulate=*/false) == CUBLAS_STATUS_SUCCESS;
  });
}

}  // namespace

void multiply_on_cublas(const Backend& backend, const Product& product) {
  TORCH_CHECK(product.out.stride(1) == 1);
  const c10::cuda::CUDAGuard guard(backend.device());
  Plan plan(product);
  check(plan.run(fastest_candidate(backend, product, plan), product.out, product.accumulate));
}

}  // namespace blockdraft::ops

#else

void blockdraft::ops::multiply_on_cublas(const Backend& /*backend*/, const Product& /*product*/) {
  TORCH_CHECK(false, "This build has no CUDA");
}

#endif
