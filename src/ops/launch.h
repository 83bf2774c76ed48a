// How ops hand tensors to kernels.
#pragma once

#include <type_traits>

#ifdef BLOCKDRAFT_CUDA
#include <c10/cuda/CUDAGuard.h>
#endif

#include "kernels/common/types.h"
#include "ops/backend.h"

namespace blockdraft::ops {

#ifdef BLOCKDRAFT_CUDA
constexpr bool kHasKernels = true;
#else
constexpr bool kHasKernels = false;
#endif

template <class T>
constexpr at::ScalarType scalar_type_of() {
  if constexpr (std::is_same_v<T, kernels::Bf16>) {
    return at::kBFloat16;
  } else if constexpr (std::is_same_v<T, kernels::Fp8>) {
    return at::kFloat8_e4m3fn;
  } else {
    return c10::CppTypeToScalarType<T>::value;
  }
}

/// Converts to a pointer of the tensor's own element type, and throws for any other. Undefined tensors give null.
class Pointer {
 public:
  explicit Pointer(const Tensor& tensor) : tensor_(tensor) {}

  template <class T>
  operator T*() const {
    if (!tensor_.defined()) return nullptr;
    constexpr at::ScalarType expected = scalar_type_of<std::remove_const_t<T>>();
    TORCH_CHECK(tensor_.scalar_type() == expected, "A kernel takes ", expected, ", not ", tensor_.scalar_type());
    return static_cast<T*>(tensor_.data_ptr());
  }

 private:
  const Tensor& tensor_;
};

inline Pointer dense(const Tensor& tensor) {
  TORCH_CHECK(!tensor.defined() || tensor.is_contiguous(), "A kernel takes a contiguous tensor");
  return Pointer(tensor);
}

/// For a kernel that is also given `stride(0)`.
inline Pointer strided(const Tensor& tensor) {
  TORCH_CHECK(!tensor.defined() || tensor.size(0) == 0 || tensor[0].is_contiguous(), "A kernel takes contiguous rows");
  return Pointer(tensor);
}

/// Enqueues a kernel on the current stream of the backend's device.
template <class Arguments>
void launch([[maybe_unused]] const Backend& backend, [[maybe_unused]] const Arguments& arguments) {
#ifdef BLOCKDRAFT_CUDA
  if (backend.device().is_cpu()) return run(arguments, kernels::Stream{});  // emulated
  const c10::cuda::CUDAGuard guard(backend.device());
  run(arguments, c10::cuda::getCurrentCUDAStream().stream());
#endif
}

}  // namespace blockdraft::ops
