// Times GEMMs at the workloads' shapes, beside ATen's. Give `training` or `decoding` to run only that part.
#include <cstdio>
#include <string_view>

#include "base/arithmetic.h"
#include "ops/loss/head.h"
#include "stopwatch.h"

namespace blockdraft::bench {
namespace {

using at::Tensor;

class Bench {
 public:
  /// TFLOP/s. The FP8 figures for the backward pass include their quantising.
  void training(int64_t rows, int64_t in, int64_t out, bool with_backward) const {
    const Tensor x = random({rows, in});
    const Tensor grad_out = random({rows, out});
    const ops::Linear layer{random({out, in})};
    const auto report = [&](const char* name, const std::function<void()>& work) {
      std::printf("  %s %4.0f", name, 2e-12 * static_cast<double>(rows * in * out) / stopwatch_.time(work, 0.05));
    };
    std::printf("%5ld x %5ld -> %5ld", rows, in, out);
    report("ATen", [&] { at::linear(x, layer.weight); });
    report("bf16", [&] { ops::linear(bf16_, x, layer); });
    for (const auto& [name, quantised] :
         {std::pair("FP8", ops::in_precision(fp8_, layer)), {"blocks", in_blocks(layer)}}) {
      if (!quantised.format.quantised()) continue;
      const ops::Activation input(x, ops::quantise(fp8_, x, quantised.input_scaling(rows)));
      report(name, [&] { ops::linear(fp8_, input, quantised); });
    }
    if (with_backward) {
      ops::Gradient gradient{layer.weight.to(at::kFloat)};
      report("| input: ATen", [&] { at::mm(grad_out, layer.weight); });
      report("bf16", [&] { ops::linear_backward(bf16_, grad_out, layer); });
      report("FP8", [&] { ops::linear_backward(fp8_, grad_out, layer); });
      report("| weight: ATen", [&] { at::mm(grad_out.t(), x); });
      report("bf16", [&] { ops::linear_weight_gradient(bf16_, grad_out, x, gradient); });
      report("FP8", [&] { ops::linear_weight_gradient(fp8_, grad_out, x, gradient); });
    }
    std::printf("\n");
  }

  void head(int64_t rows, int64_t width, int64_t vocabulary) const {
    const Tensor hidden = random({rows, width});
    const ops::Linear layer{random({vocabulary, width}).mul_(0.02)};
    const Tensor labels = at::randint(vocabulary, {rows}, hidden.options().dtype(at::kInt));
    std::printf("head %ld x %ld -> %ld", rows, width, vocabulary);
    for (const ops::Backend* backend : {&bf16_, &fp8_}) {
      const ops::Head head = ops::Head::for_training(*backend, layer);
      const double seconds = stopwatch_.time([&] { ops::head_loss(*backend, hidden, head, labels); });
      std::printf("  %s %.1f ms", ops::name_of(backend->precision()).c_str(), seconds * 1e3);
    }
    std::printf("\n");
    release_cached_memory(stopwatch_.device());
  }

  /// GB/s of weights, which are taken in turn from more copies than the cache holds.
  void decoding(int64_t in, int64_t out) const {
    const Tensor copies = random({ceil_div(1 << 28, in * out), out, in});
    for (const std::string_view form : {"ATen", "bf16", "FP8", "blocks"}) {
      std::vector<ops::Linear> layers;
      for (const Tensor& weight : copies.unbind()) {
        const ops::Linear unquantised{weight};
        layers.push_back(form == "FP8"      ? ops::in_precision(fp8_, unquantised)
                         : form == "blocks" ? in_blocks(unquantised)
                                            : unquantised);
      }
      std::printf("%5ld -> %5ld %-6s", in, out, std::string(form).c_str());
      for (const int64_t rows : {1, 16, 64}) {
        const Tensor x = random({rows, in});
        const auto pass = [&] {
          for (const ops::Linear& layer : layers)
            form == "ATen" ? at::linear(x, layer.weight) : ops::linear(fp8_, x, layer);
        };
        const double seconds = stopwatch_.time(pass, 0.003) / static_cast<double>(layers.size());
        std::printf("  %2ld rows %5.1f us %4.0f GB/s", rows, seconds * 1e6,
                    1e-9 * static_cast<double>(layers[0].weight.nbytes()) / seconds);
      }
      std::printf("\n");
    }
  }

 private:
  Tensor random(at::IntArrayRef shape) const { return at::randn(shape, bf16_.tensor_options()); }

  ops::Linear in_blocks(const ops::Linear& layer) const {
    if (!ops::multiplies_blocks(fp8_)) return layer;
    const Tensor scales = random({layer.format.rows / 128, layer.format.columns / 128});
    return ops::Linear::from(
        {layer.weight.mul(64).to(at::kFloat8_e4m3fn), ops::arrange_block_scales(scales), ops::Scaling::kBlocks});
  }

  Stopwatch stopwatch_;
  ops::Backend bf16_{stopwatch_.device(), {ops::Precision::kBf16}};
  ops::Backend fp8_{stopwatch_.device(), {ops::Precision::kFp8}};
};

}  // namespace
}  // namespace blockdraft::bench

int main(int count, char** arguments) {  // NOLINT(bugprone-exception-escape)
  using Shapes = std::vector<std::pair<int64_t, int64_t>>;
  const std::string_view part = count > 1 ? arguments[1] : "";
  const blockdraft::bench::Bench bench;
  if (part != "training") {
    for (const auto& [in, out] :
         Shapes{{4096, 6144}, {4096, 4096}, {4096, 24576}, {12288, 4096}, {5120, 34816}, {17408, 5120}}) {
      bench.decoding(in, out);
    }
  }
  if (part == "decoding") return 0;
  for (const auto& [in, out] : Shapes{{5120, 16384}, {6144, 5120}, {5120, 34816}, {17408, 5120}})
    bench.training(4096, in, out, false);
  for (const auto& [in, out] : Shapes{{5120, 6144}, {5120, 34816}, {17408, 5120}, {1024, 6144}})
    bench.training(8192, in, out, true);
  for (const int64_t rows : {1920, 3840, 7680}) bench.head(rows, 5120, 248320);
}
