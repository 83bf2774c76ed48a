// Norms, rotary embedding, SwiGLU and quantisation: reference implementations against autograd, and kernels against the
// references.
#include "ops/dense_support.h"
#include "ops/rowwise/rope.h"
#include "ops/rowwise/sigmoid_gate.h"
#include "ops/rowwise/swiglu.h"

namespace blockdraft::testing {
namespace {

using at::Tensor;
using ops::Scaling;
using Shape = std::pair<int64_t, int64_t>;

Tensor rotation_for(int64_t tokens, int64_t rotated, at::Device device) {
  return ops::rotation_table({at::rand({rotated / 2}, device), 1.1},
                             at::randint(5000, {tokens}, at::device(device).dtype(at::kInt)));
}

TEST(Norm, MatchesAutograd) {
  for (const bool plus_one : {false, true}) {
    const Tensor x = leaf({5, 12});
    const Tensor gain = leaf({12});
    const Tensor update = at::randn({5, 12});
    const Tensor grad_out = at::randn({5, 12});
    const Tensor grad_sum = at::randn({5, 12});
    const Tensor out = at::rms_norm(x + update, {12}, gain + (plus_one ? 1 : 0), 1e-3);
    (out * grad_out + (x + update) * grad_sum).sum().backward();

    const ops::Norm norm{gain.detach(), 1e-3, plus_one};
    const ops::Normed normed = ops::add_rms_norm(*cpu_fp32(), x.detach(), update, norm);
    ops::Gradient grad_gain = fresh_gradient(gain);
    const Tensor grad = ops::add_rms_norm_backward(*cpu_fp32(), grad_out, grad_sum, normed.sum, norm, grad_gain);
    EXPECT_LT(relative_error(normed.out, out), kFp32Tolerance);
    EXPECT_LT(relative_error(grad, x.grad()), kFp32Tolerance);
    EXPECT_LT(relative_error(grad_gain.sum, gain.grad()), kFp32Tolerance);
  }
}

TEST(Rope, MatchesComplexRotationAndAutograd) {
  const Tensor heads = leaf({5, 3, 12});
  const Tensor gain = leaf({12});
  const Tensor grad_out = at::randn({5, 3, 12});
  const Tensor rotation = rotation_for(5, 8, at::kCPU);
  const auto parts = at::rms_norm(heads, {12}, gain, 1e-6).chunk(3, 2);
  const Tensor turned =
      at::complex(parts[0], parts[1]) * at::complex(rotation.slice(1, 0, 4), rotation.slice(1, 4)).unsqueeze(1);
  const Tensor out = at::cat({at::real(turned), at::imag(turned), parts[2]}, 2);
  out.backward(grad_out);

  const ops::Norm norm{gain.detach()};
  const Tensor grad = at::empty_like(grad_out);
  ops::Gradient grad_gain = fresh_gradient(gain);
  ops::norm_rope_backward(*cpu_fp32(), grad_out, heads.detach(), norm, rotation, grad, grad_gain);
  EXPECT_LT(relative_error(ops::norm_rope(*cpu_fp32(), heads.detach(), norm, rotation), out), kFp32Tolerance);
  EXPECT_LT(relative_error(grad, heads.grad()), kFp32Tolerance);
  EXPECT_LT(relative_error(grad_gain.sum, gain.grad()), kFp32Tolerance);
}

TEST(SwiGlu, MatchesAutograd) {
  const Tensor gate_up = leaf({5, 14});
  const Tensor grad_out = at::randn({5, 7});
  const Tensor out = at::silu(gate_up.slice(1, 0, 7)) * gate_up.slice(1, 7);
  out.backward(grad_out);
  const Tensor overwritten = gate_up.detach().clone();
  EXPECT_LT(relative_error(ops::swiglu(*cpu_fp32(), overwritten), out), kFp32Tolerance);
  ops::swiglu_backward(*cpu_fp32(), grad_out, overwritten);
  EXPECT_LT(relative_error(overwritten, gate_up.grad()), kFp32Tolerance);
}

TEST(Quantise, KeepsRowsOfAnyMagnitudeAndZeros) {
  const Tensor sizes = at::tensor({1e-12F, 1.0F, 1e12F}).unsqueeze(1);
  const Tensor x = at::randn({3, 256});
  for (const Scaling scaling : {Scaling::kRows, Scaling::kBlocks}) {
    EXPECT_LT(relative_error(ops::dequantise(ops::quantise(*cpu_fp32(), x * sizes, scaling)) / sizes, x),
              kFp8Tolerance);
    EXPECT_TRUE(ops::dequantise(ops::quantise(*cpu_fp32(), x * 0, scaling)).equal(x * 0));
  }
}

class RowwiseKernel : public DenseKernelTest {
 protected:
  /// Codes may differ where a value lies on a tie, which bf16 inputs often do.
  void expect_quantised(const ops::Operand& actual, const ops::Operand& expected) const {
    EXPECT_LT(relative_error(actual.scales, expected.scales), 1e-6);
    EXPECT_LT(relative_error(ops::dequantise(actual), ops::dequantise(expected)), 1.5e-2);
  }

  static std::vector<Scaling> scalings_for(int64_t width) {
    return width % 128 == 0 ? std::vector{Scaling::kRows, Scaling::kBlocks} : std::vector{Scaling::kRows};
  }
};

TEST_F(RowwiseKernel, NormMatchesReference) {
  for (const auto& [rows, width] :
       cases<Shape>({{1, 8}, {19, 576}, {5, 1152}, {3, 5120}, {2, 8192}}, {{1031, 5120}, {4099, 1024}})) {
    for (const bool with_all : {false, true}) {
      SCOPED_TRACE(concat(rows, " x ", width, with_all ? ", with an update" : ""));
      const Tensor x = random({rows, width}, 3);
      const Tensor update = with_all ? random({rows, width}) : Tensor();
      const ops::Norm norm{random({width}), 1e-2, with_all};
      const ops::Norm fp32_norm{to_fp32(norm.weight), 1e-2, with_all};
      const ops::Normed expected = ops::add_rms_norm(*reference, to_fp32(x), to_fp32(update), fp32_norm);
      const ops::Normed normed = ops::add_rms_norm(*fused, x, update, norm);
      EXPECT_LT(relative_error(normed.sum, expected.sum), kBf16Tolerance);
      EXPECT_LT(relative_error(normed.out, expected.out), kBf16Tolerance);
      for (const Scaling scaling : scalings_for(width)) {
        for (const bool only_quantised : {false, true}) {
          const ops::Normed both = ops::add_rms_norm(*fused, x, update, norm, scaling, only_quantised);
          expect_quantised(both.quantised, ops::quantise(*reference, normed.out, scaling));
          EXPECT_EQ(both.out.defined(), !only_quantised);
        }
      }

      const Tensor grad_out = random({rows, width});
      ops::Gradient gain = fresh_gradient(norm.weight);
      ops::Gradient expected_gain = fresh_gradient(norm.weight);
      for (int contribution = 0; contribution < 2; ++contribution) {
        EXPECT_LT(relative_error(ops::add_rms_norm_backward(*fused, grad_out, update, x, norm, gain),
                                 ops::add_rms_norm_backward(*reference, to_fp32(grad_out), to_fp32(update), to_fp32(x),
                                                            fp32_norm, expected_gain)),
                  kBf16Tolerance);
        EXPECT_LT(relative_error(gain.sum, expected_gain.sum), kFp32Tolerance);
      }
    }
  }
}

TEST_F(RowwiseKernel, RopeMatchesReference) {
  using Case = std::array<int64_t, 4>;
  for (const auto& [tokens, count, size, rotated] : cases<Case>(
           {{1, 1, 8, 2}, {37, 9, 64, 64}, {11, 3, 96, 36}, {7, 6, 128, 128}, {5, 5, 256, 64}, {3, 5, 512, 512}},
           {{2053, 32, 128, 128}})) {
    for (const int variant : {0, 1, 2}) {  // no norm, a norm, and 1 + w with gradients in fp32
      SCOPED_TRACE(concat(tokens, " x ", count, " x ", size, ", variant ", variant));
      const Tensor heads = random({tokens, count + 1, 2 * size}, 2).narrow(1, 1, count).narrow(2, size, size);
      const Tensor rotation = rotation_for(tokens, rotated, device);
      const ops::Norm norm{variant > 0 ? random({size}) : Tensor(), 1e-2, variant == 2};
      const ops::Norm fp32_norm{to_fp32(norm.weight), 1e-2, variant == 2};
      EXPECT_LT(relative_error(ops::norm_rope(*fused, heads, norm, rotation),
                               ops::norm_rope(*reference, to_fp32(heads), fp32_norm, rotation)),
                kBf16Tolerance);

      const Tensor grad_out = random(heads.sizes());
      const Tensor grad = random({tokens, count + 2, size});
      const Tensor expected = to_fp32(grad);
      ops::Gradient gain{at::ones({size}, device), false};
      ops::Gradient expected_gain{at::ones({size}, device), false};
      ops::norm_rope_backward(*fused, variant == 2 ? to_fp32(grad_out) : grad_out, heads, norm, rotation,
                              grad.narrow(1, 1, count), gain);
      ops::norm_rope_backward(*reference, to_fp32(grad_out), to_fp32(heads), fp32_norm, rotation,
                              expected.narrow(1, 1, count), expected_gain);
      EXPECT_LT(relative_error(grad, expected), kBf16Tolerance);
      EXPECT_LT(relative_error(gain.sum, expected_gain.sum), kFp32Tolerance);
    }
  }
}

TEST_F(RowwiseKernel, SwiGluMatchesReference) {
  for (const auto& [rows, width] :
       cases<Shape>({{1, 8}, {7, 1544}, {3, 384}, {2, 17408}, {1, 28672}}, {{515, 17408}})) {
    SCOPED_TRACE(concat(rows, " x ", width));
    const Tensor gate_up = random({rows, 2 * width}, 3);
    gate_up[0][0] = -200;
    const Tensor expected = to_fp32(gate_up);
    const Tensor out = ops::swiglu(*fused, gate_up);
    EXPECT_LT(relative_error(out, ops::swiglu(*reference, expected)), kBf16Tolerance);
    for (const Scaling scaling : scalings_for(width)) {
      expect_quantised(ops::swiglu(*fused, gate_up, scaling).quantised, ops::quantise(*reference, out, scaling));
    }
    const Tensor geglu = ops::swiglu(*fused, gate_up, Scaling::kNone, ops::Glu::kGeGlu).values;
    EXPECT_LT(relative_error(geglu, ops::glu_reference(expected, ops::Glu::kGeGlu)), kBf16Tolerance);
    const Tensor grad_out = random({rows, width});
    const bool fits = ops::fits_fp8(0, 2 * width);
    const ops::Operand in_fp8 =
        fits ? ops::swiglu_backward(*fused, grad_out, gate_up, Scaling::kRows).quantised : ops::Operand();
    ops::swiglu_backward(*fused, grad_out, gate_up);
    if (fits) expect_quantised(in_fp8, ops::quantise(*reference, gate_up));
    ops::swiglu_backward(*reference, to_fp32(grad_out), expected);
    EXPECT_LT(relative_error(gate_up, expected), kBf16Tolerance);
  }
}

TEST_F(RowwiseKernel, SigmoidGateMatchesReference) {
  for (const auto& [heads, size] : {std::pair(1, 8), {3, 128}, {40, 256}}) {
    const Tensor x = random({3, heads, size});
    const Tensor gate = random({3, heads, 2 * size}, 3).slice(2, size);
    const Tensor out = ops::sigmoid_gate(*fused, x, gate).values;
    EXPECT_LT(relative_error(out, (to_fp32(x) * to_fp32(gate).sigmoid()).flatten(1)), kBf16Tolerance);
    for (const Scaling scaling : scalings_for(heads * size)) {
      expect_quantised(ops::sigmoid_gate(*fused, x, gate, scaling).quantised, ops::quantise(*reference, out, scaling));
    }
  }
}

TEST_F(RowwiseKernel, QuantisingMatchesReference) {
  for (const auto& [rows, width] :
       cases<Shape>({{1, 16}, {131, 136}, {521, 8}, {7, 640}, {2, 8320}}, {{1030, 34816}})) {
    SCOPED_TRACE(concat(rows, " x ", width));
    const Tensor x = random({rows, width + 8}).mul_(random({rows, 1}).exp()).narrow(1, 8, width);
    for (const Scaling scaling : scalings_for(width)) {
      expect_quantised(ops::quantise(*fused, x, scaling), ops::quantise(*reference, x, scaling));
    }
    expect_quantised(ops::quantise_transposed(*fused, x), ops::quantise_transposed(*reference, x));
    const Tensor scales = ops::quantise(*reference, x).scales;
    expect_quantised(ops::quantise_transposed(*fused, x, scales), ops::quantise_transposed(*reference, x, scales));
  }
}

TEST_F(RowwiseKernel, TransposingKeepsTheCodesOfTheLargestRow) {
  for (int trial = 0; trial < 100; ++trial) {
    const ops::Operand row = ops::quantise(*fused, random({1, 16}));
    row.scales.uniform_(0.1, 10);
    const auto [left, right] = ops::transpose_both(*fused, row, row);
    for (const Tensor& codes : {left.values, right.values})
      ASSERT_TRUE(to_fp32(codes.select(1, 0)).equal(to_fp32(row.values[0])));
  }
}

TEST_F(RowwiseKernel, TransposingCodesMatchesReference) {
  for (const auto& [rows, width] : cases<Shape>({{1, 16}, {131, 272}, {1100, 32}}, {{8192, 34816}})) {
    SCOPED_TRACE(concat(rows, " x ", width));
    const auto quantised = [&](int64_t columns) {
      const ops::Operand operand = ops::quantise(*fused, random({rows, columns}));
      // Scales in bf16 could differ by just a power of two, which may be rounded either way.
      operand.scales.mul_(at::randn_like(operand.scales).exp_());
      return operand;
    };
    const ops::Operand left = quantised(width);
    const ops::Operand right = quantised(48);
    const auto [own_left, own_right] = ops::transpose_both(*fused, left, right);
    const auto [expected_left, expected_right] = ops::transpose_both(*reference, left, right);
    expect_quantised(own_left, expected_left);
    expect_quantised(own_right, expected_right);
  }
}

}  // namespace
}  // namespace blockdraft::testing
