// Times what Hopper's GEMMs can do in their epilogues, beside a GEMM and a second kernel.
#include <cmath>
#include <cstdio>

#include <ATen/ATen.h>

#include "ops/loss/head.h"
#include "ops/loss/logits.h"
#include "ops/rowwise/norm.h"
#include "stopwatch.h"

namespace blockdraft::bench {
namespace {

using at::Tensor;

constexpr int64_t kTokens = 4096;
constexpr int64_t kSlots = int64_t{512} * 15;
constexpr int64_t kSamples = 128;

class Bench {
 public:
  explicit Bench(ops::Precision precision) : backend_(watch_.device(), {precision}) {}

  /// The head's GEMM, the loss, and the sampled backward pass.
  void head(int64_t width, int64_t vocabulary, int64_t candidates = 0) const {
    const ops::Head head =
        ops::Head::for_training(backend_, {normal({vocabulary, width}).mul_(3 / std::sqrt(width))}, kSamples);
    const Tensor hidden = normal({kSlots, width});
    const Tensor labels = at::randint(vocabulary, {kSlots}, hidden.options().dtype(at::kInt));
    const Tensor logits = ops::allocate_logits(hidden, vocabulary);
    const auto loss = [&](ops::Fuse fuse) { ops::head_loss(backend_, hidden, head, labels, candidates, logits, fuse); };
    std::printf("head %ld -> %ld, %ld candidates", width, vocabulary, candidates);
    compare([&] { loss(ops::Fuse::kNever); }, [&] { loss(ops::Fuse::kIfPossible); });
  }

  /// A sublayer's last GEMM, the residual addition, and the next norm.
  void residual(int64_t depth, int64_t width) const {
    const ops::Linear layer = ops::in_precision(backend_, {normal({width, depth}).mul_(0.01 / std::sqrt(depth))});
    const ops::Scaling scaling = layer.input_scaling(kTokens);
    ops::Activation x = normal({kTokens, depth});
    if (scaling != ops::Scaling::kNone) x.quantised = ops::quantise(backend_, x.values);
    const Tensor sum = normal({kTokens, width});
    const ops::Norm norm{normal({width})};
    const auto add_and_norm = [&](const Tensor& update) {
      ops::add_rms_norm(backend_, sum, update, norm, scaling, /*only_quantised=*/true);
    };
    std::printf("residual %ld -> %ld", depth, width);
    compare([&] { add_and_norm(ops::linear(backend_, x, layer)); },
            [&] {
              ops::add_linear(backend_, x, layer, sum);
              add_and_norm({});
            });
  }

 private:
  Tensor normal(at::IntArrayRef sizes) const { return at::randn(sizes, backend_.tensor_options()); }

  void compare(const std::function<void()>& apart, const std::function<void()>& fused) const {
    TORCH_CHECK(backend_.may_use_hopper(), "This benchmark needs Hopper");
    const std::vector<double> seconds = watch_.time_in_turns({apart, fused});
    std::printf(", %s: apart %.4f ms, fused %.4f ms\n", ops::name_of(backend_.precision()).c_str(), seconds[0] * 1e3,
                seconds[1] * 1e3);
  }

  Stopwatch watch_;
  ops::Backend backend_;
};

}  // namespace
}  // namespace blockdraft::bench

int main() {
  using blockdraft::ops::Precision;
  for (const Precision precision : {Precision::kBf16, Precision::kFp8}) {
    const blockdraft::bench::Bench bench(precision);
    bench.head(5120, 248320);  // Qwen3.6-27B
    bench.head(5120, 248320, /*candidates=*/16);
    bench.head(4096, 151936);     // Qwen3-8B
    bench.head(1024, 151936);     // Qwen3-0.6B
    bench.head(576, 49152);       // SmolLM2-135M
    bench.residual(17408, 5120);  // Qwen3.6-27B's MLP
    bench.residual(6144, 5120);   // its mixers
    bench.residual(4096, 4096);   // Qwen3-8B's attention
  }
}
