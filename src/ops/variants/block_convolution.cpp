#include "ops/variants/block_convolution.h"

#include <bit>

#include <ATen/TensorOperators.h>
#include <ATen/ops/empty_like.h>

#include "base/arithmetic.h"
#include "kernels/variants/block_convolution.h"
#include "ops/vectors.h"

namespace blockdraft::ops {
namespace {

/// The backward kernel divides the blocks into as many shares as give each multiprocessor about this many channels.
constexpr int64_t kChannelsPerMultiprocessor = 8192;

class Reference {
 public:
  explicit Reference(const Convolution& convolution)
      : deltas_(convolution.deltas.unflatten(0, {-1, convolution.block_size})),
        base_(convolution.base.unflatten(1, {deltas_.size(3), -1})) {}

  Tensor forward(const Tensor& input) const {
    const Tensor x = grouped(input);
    const Tensor out = coefficient(0).mul_(x);
    for (int64_t j = 1; j < base_.size(0); ++j) later(out, j).addcmul_(later(coefficient(j), j), earlier(x, j));
    return out.view(input.sizes());
  }

  Tensor backward(const Tensor& grad_out, const Tensor& input, Gradient& base) const {
    const Tensor x = grouped(input);
    const Tensor grad = grouped(grad_out);
    const Tensor grad_x = coefficient(0).mul_(grad);
    for (int64_t j = 1; j < base_.size(0); ++j) earlier(grad_x, j).addcmul_(later(coefficient(j), j), later(grad, j));

    const Tensor grad_base = at::empty_like(base.sum);
    deltas_.zero_();
    for (int64_t j = 0; j < base_.size(0); ++j) {
      const Tensor grad_coefficient = later(grad, j) * earlier(x, j);
      grad_base[j].copy_(grad_coefficient.flatten(0, 1).sum(0, /*keepdim=*/false, at::kFloat).flatten());
      later(deltas_.select(2, j), j).copy_(grad_coefficient.sum(3));
    }
    base.add(grad_base);
    return grad_x.view(input.sizes());
  }

 private:
  // All are [blocks, slots, groups, channels].
  Tensor grouped(const Tensor& rows) const { return rows.view({-1, deltas_.size(1), base_.size(1), base_.size(2)}); }
  Tensor coefficient(int64_t j) const { return (base_[j] + deltas_.select(2, j).unsqueeze(3)).contiguous(); }
  static Tensor later(const Tensor& blocks, int64_t j) { return blocks.slice(1, j); }
  static Tensor earlier(const Tensor& blocks, int64_t j) { return blocks.narrow(1, 0, blocks.size(1) - j); }

  Tensor deltas_;  // [blocks, slots, kernel size, groups]
  Tensor base_;    // [kernel size, groups, channels]
};

int64_t group_of(const Convolution& convolution) { return convolution.base.size(1) / convolution.deltas.size(2); }

bool fuses(const Backend& backend, const Convolution& convolution, const Tensor& x, const Tensor& grad_out = {}) {
  const auto& [base, deltas, block_size] = convolution;
  TORCH_CHECK(x.dim() == 2 && base.size(1) == x.size(1) && (!grad_out.defined() || grad_out.sizes() == x.sizes()));
  TORCH_CHECK(deltas.size(0) == x.size(0) && deltas.size(1) == base.size(0) && x.size(1) % deltas.size(2) == 0);
  TORCH_CHECK(base.size(0) <= block_size && x.size(0) % block_size == 0);
  const int64_t group = group_of(convolution);
  return backend.fuses("block_convolution", in_dense_vectors(base, x, grad_out) &&
                                                base.size(0) <= kernels::kMaxConvolutionSize &&
                                                std::has_single_bit<uint64_t>(group) && group >= 8 &&
                                                group <= kernels::kMaxConvolutionGroup);
}

kernels::ConvolutionWeights kernel_weights(const Convolution& convolution) {
  return {.base = dense(convolution.base),
          .deltas = strided(convolution.deltas),
          .delta_stride = convolution.deltas.stride(0),
          .size = static_cast<int>(convolution.base.size(0)),
          .group = static_cast<int>(group_of(convolution)),
          .block_size = static_cast<int>(convolution.block_size)};
}

}  // namespace

Tensor block_convolution(const Backend& backend, const Tensor& x, const Convolution& convolution) {
  if (!fuses(backend, convolution, x)) return Reference(convolution).forward(x);
  Tensor out = x.new_empty(x.sizes());
  launch(backend, kernels::BlockConvolution{.x = dense(x),
                                            .weights = kernel_weights(convolution),
                                            .out = dense(out),
                                            .rows = static_cast<int>(x.size(0)),
                                            .width = static_cast<int>(x.size(1))});
  return out;
}

Tensor block_convolution_backward(const Backend& backend, const Tensor& grad_out, const Tensor& x,
                                  const Convolution& convolution, Gradient& base) {
  if (!fuses(backend, convolution, x, grad_out)) return Reference(convolution).backward(grad_out, x, base);
  const int64_t blocks = x.size(0) / convolution.block_size;
  const int64_t enough = resident_blocks(backend, ceil_div(kChannelsPerMultiprocessor, x.size(1)), blocks);
  const int64_t rows_per_share = ceil_div(std::max<int64_t>(blocks, 1), enough) * convolution.block_size;
  const Tensor shares = x.new_empty({ceil_div(x.size(0), rows_per_share), convolution.base.numel()}, at::kFloat);
  Tensor grad_x = x.new_empty(x.sizes());
  launch(backend, kernels::BlockConvolutionBackward{.grad_out = dense(grad_out),
                                                    .x = dense(x),
                                                    .weights = kernel_weights(convolution),
                                                    .grad_x = dense(grad_x),
                                                    .grad_base = dense(shares),
                                                    .rows_per_share = static_cast<int>(rows_per_share),
                                                    .rows = static_cast<int>(x.size(0)),
                                                    .width = static_cast<int>(x.size(1))});
  add_shares(backend, shares, base);
  return grad_x;
}

}  // namespace blockdraft::ops
