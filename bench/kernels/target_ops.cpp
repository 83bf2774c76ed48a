// Times the ops that only a target has, at real models' shapes.
// Usage: bench_target_ops [delta] [experts] [blocks] [mlp] [attention] [quantising]
#include <algorithm>
#include <cstdio>
#include <functional>
#include <string_view>
#include <vector>

#include <ATen/ATen.h>

#include "ops/attention/causal_attention.h"
#include "ops/gemm/gated_linear.h"
#include "ops/moe/experts.h"
#include "ops/recurrent/resumed_delta.h"
#include "stopwatch.h"

namespace blockdraft::bench {
namespace {

using at::Tensor;

constexpr int64_t kTokens = 4096;
/// Qwen3.6-27B's.
constexpr ops::DeltaShape kDeltaShape{
    .key_heads = 16, .value_heads = 48, .key_size = 128, .value_size = 128, .conv_taps = 4};

struct Layout {
  int64_t rows;
  int64_t capacity;

  ops::Packing on(at::Device device) const {
    std::vector<int64_t> lengths(rows, kTokens / rows);
    lengths.back() += kTokens % rows;
    lengths.resize(capacity);
    return ops::packing_of(lengths, device);
  }
};
constexpr Layout kLayouts[] = {{1, 1}, {1, 16}, {1, 256}, {7, 16}, {7, 256}, {40, 256}};

class Bench {
 public:
  void delta() const {
    const ops::DeltaWeights weights = delta_weights();
    const ops::DeltaInputs inputs = delta_inputs();
    for (const Layout& layout : kLayouts) {
      const ops::Packing packing = layout.on(watch_.device());
      const auto milliseconds = [&](const ops::Backend& backend) {
        return 1e3 * watch_.time([&] { ops::gated_delta(backend, inputs, weights, packing); });
      };
      const double fastest = milliseconds(fastest_);
      std::printf("delta 16/48 x 128, %2ld of %3ld rows: %.3f ms, portable %.3f ms\n", layout.rows, layout.capacity,
                  fastest, milliseconds(portable_));
    }
  }

  void attention(int64_t heads, int64_t kv_heads, int64_t size) const {
    const Tensor q = normal({kTokens, heads, size});
    const Tensor k = normal({kTokens, kv_heads, size});
    const Tensor v = normal({kTokens, heads + 2 * kv_heads, size}).slice(1, -kv_heads);
    for (const Layout& layout : kLayouts) {
      const ops::Packing packing = layout.on(watch_.device());
      std::printf("attention %ld/%ld x %ld, %2ld of %3ld rows:", heads, kv_heads, size, layout.rows, layout.capacity);
      for (const ops::AttentionAlgorithm algorithm : ops::causal_algorithms(fastest_, size)) {
        const auto milliseconds = [&](const ops::Backend& backend) {
          return 1e3 * watch_.time([&] { ops::causal_attention(backend, q, k, v, packing, {}, algorithm); });
        };
        std::printf("  %s %.3f ms", name_of(algorithm).c_str(), milliseconds(fastest_));
        if (algorithm != ops::AttentionAlgorithm::kFlashAttention)
          std::printf(" (portable %.3f)", milliseconds(portable_));
      }
      std::printf("\n");
    }
  }

  void quantising_attention(int64_t heads, int64_t kv_heads, int64_t size) const {
    const Tensor q = normal({kTokens, heads, size});
    const Tensor k = normal({kTokens, kv_heads, size});
    const Tensor v = normal({kTokens, kv_heads, size});
    const ops::Packing row = ops::packing_of({kTokens}, watch_.device());
    std::printf("quantising attention %ld/%ld x %ld\n", heads, kv_heads, size);
    compare_quantising([&](ops::Scaling scaling) {
      return ops::causal_attention(fastest_, q, k, v, row, {}, scaling, ops::AttentionAlgorithm::kWideTiles);
    });
  }

  void quantising_delta() const {
    const ops::DeltaWeights weights = delta_weights();
    const ops::DeltaInputs inputs = delta_inputs();
    const ops::ResumedRows resumed({kTokens}, {0}, kDeltaShape.conv_taps, watch_.device());
    const Tensor states = normal({1, 48, 128, 128}).to(at::kFloat);
    const Tensor recent = normal({1, kDeltaShape.conv_taps - 1, kDeltaShape.channels()});
    std::printf("quantising delta 16/48 x 128, resumed\n");
    compare_quantising([&](ops::Scaling scaling) {
      return ops::resume_gated_delta(fastest_, inputs, weights, resumed, states, recent, scaling);
    });
  }

  void experts(int64_t count, int64_t width) const {
    constexpr int64_t kHidden = 2048;
    constexpr int64_t kChosen = 8;
    const ops::Experts unquantised{
        {normal({count * 2 * width, kHidden})}, {normal({count * kHidden, width})}, kChosen, true};
    const ops::Experts quantised{ops::in_precision(fp8_, unquantised.gate_up),
                                 ops::in_precision(fp8_, unquantised.down), kChosen, true};
    for (const int64_t tokens : {int64_t{16}, kTokens}) {
      const Tensor x = normal({tokens, kHidden});
      const Tensor logits = normal({tokens, count});
      for (const ops::Experts* experts : {&unquantised, &quantised}) {
        const double seconds = watch_.time([&] { ops::mix_experts(fastest_, x, logits, *experts); });
        std::printf("experts 8 of %ld x %ld, %s, %4ld tokens: %.3f ms, %.0f TFLOP/s\n", count, width,
                    experts == &unquantised ? "bf16" : " FP8", tokens, seconds * 1e3,
                    6e-12 * static_cast<double>(tokens * kChosen * kHidden * width) / seconds);
      }
    }
  }

  /// The MLP of Qwen3.6-27B's FP8 release.
  void blocks(int64_t inputs, int64_t outputs) const {
    const ops::Linear layer =
        ops::Linear::from({normal({outputs, inputs}).to(at::kFloat8_e4m3fn),
                           ops::arrange_block_scales(normal({outputs / 128, inputs / 128})), ops::Scaling::kBlocks});
    const ops::Activation x(Tensor(), ops::quantise(fastest_, normal({kTokens, inputs}), ops::Scaling::kBlocks));
    const auto rate = [&](const ops::Backend& backend) {
      return 2e-12 * static_cast<double>(kTokens * inputs * outputs) /
             watch_.time([&] { ops::linear(backend, x, layer); });
    };
    const double fastest = rate(fastest_);
    std::printf("FP8 blocks %ld -> %ld: %.0f TFLOP/s, portable %.0f\n", inputs, outputs, fastest, rate(portable_));
  }

  bool on_hopper() const { return fastest_.may_use_hopper(); }

  /// The first half of an MLP, up to the input of its last GEMM.
  void mlp(int64_t hidden, int64_t width) const {
    const ops::Linear layer{normal({2 * width, hidden}).mul_(0.02)};
    const Tensor x = normal({kTokens, hidden});
    const auto apart = [&] { ops::swiglu(fastest_, ops::linear(fastest_, x, layer)); };
    const auto fused = [&] {
      ops::gated_linear(fastest_, x, layer, ops::Scaling::kNone, ops::Glu::kSwiGlu, ops::Fuse::kIfPossible);
    };
    const std::vector<double> seconds = watch_.time_in_turns({apart, fused});
    std::printf("gate and up %ld -> %ld: apart %.4f ms, fused %.4f ms\n", hidden, width, seconds[0] * 1e3,
                seconds[1] * 1e3);
  }

 private:
  Tensor normal(at::IntArrayRef sizes) const { return at::randn(sizes, fastest_.tensor_options()); }

  ops::DeltaWeights delta_weights() const {
    const auto floats = [&](at::IntArrayRef sizes) { return normal(sizes).to(at::kFloat); };
    return {kDeltaShape, floats({4, kDeltaShape.channels()}), floats({48}).exp(), floats({48}) - 4, floats({128})};
  }

  ops::DeltaInputs delta_inputs() const {
    const auto qkvz =
        normal({kTokens, kDeltaShape.channels() + kDeltaShape.value_width()}).split(kDeltaShape.channels(), 1);
    const auto ab = normal({kTokens, 2 * kDeltaShape.value_heads}).chunk(2, 1);
    return {qkvz[0], qkvz[1], ab[0], ab[1]};
  }

  /// Prints what it adds to a token mixer's time to quantise its result, on one row.
  void compare_quantising(const std::function<ops::Activation(ops::Scaling)>& mix) const {
    for (const ops::Scaling scaling : {ops::Scaling::kRows, ops::Scaling::kBlocks}) {
      std::vector<std::function<void()>> ways{
          [&] { mix(ops::Scaling::kNone); },
          [&] { ops::quantise(fastest_, mix(ops::Scaling::kNone).values, scaling); }};
      const bool fuses = mix(scaling).quantised.scaling == scaling;
      if (fuses) ways.emplace_back([&] { mix(scaling); });
      const std::vector<double> seconds = watch_.time_in_turns(ways);
      std::printf("  by %s: bf16 %.4f ms, apart %.4f ms", scaling == ops::Scaling::kRows ? "rows" : "blocks",
                  seconds[0] * 1e3, seconds[1] * 1e3);
      if (fuses) std::printf(", fused %.4f ms", seconds[2] * 1e3);
      std::printf("\n");
    }
  }

  Stopwatch watch_;
  ops::Backend fastest_{watch_.device(), {ops::Precision::kBf16}};
  ops::Backend portable_{watch_.device(), {ops::Precision::kBf16, ops::Kernels::kPortable}};
  ops::Backend fp8_{watch_.device(), {ops::Precision::kFp8}};
};

}  // namespace
}  // namespace blockdraft::bench

int main(int count, char** arguments) {
  const auto wanted = [&](std::string_view op) {
    return count == 1 || std::count(arguments + 1, arguments + count, op) > 0;
  };
  const blockdraft::bench::Bench bench;
  if (wanted("delta")) bench.delta();
  if (wanted("experts")) {
    bench.experts(256, 512);  // Qwen3.6-35B-A3B
    bench.experts(128, 768);  // Qwen3-30B-A3B
  }
  if (wanted("blocks")) {
    bench.blocks(5120, 34816);
    bench.blocks(17408, 5120);
  }
  if (wanted("mlp") && bench.on_hopper()) {
    bench.mlp(5120, 17408);  // Qwen3.6-27B
    bench.mlp(4096, 12288);  // Qwen3-8B
    bench.mlp(5376, 21504);  // Gemma 4 31B
    bench.mlp(1024, 3072);   // Qwen3-0.6B
    bench.mlp(2048, 512);    // Qwen3.6-35B-A3B's shared expert
  }
  if (wanted("quantising")) {
    bench.quantising_attention(32, 8, 128);   // Qwen3-8B
    bench.quantising_attention(32, 16, 256);  // Gemma 4 31B
    bench.quantising_delta();
  }
  if (wanted("attention")) {
    bench.attention(24, 4, 256);  // Qwen3.6-27B
    bench.attention(32, 8, 128);  // Qwen3-8B
    bench.attention(9, 3, 64);    // SmolLM2-135M
  }
}
