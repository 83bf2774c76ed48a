// Times one layer's anchor attention on the workloads' shapes. TFLOP/s counts visible scores only, at two GEMMs forward
// and five backward. Without a GPU it times the reference implementation, on the shapes of small models.
#include "ops/attention/anchor_attention.h"

#include <array>
#include <cstdio>

#include <ATen/CPUGeneratorImpl.h>

namespace blockdraft {
namespace {

struct Shape {
  const char* name;
  int64_t tokens, row_length, blocks, block_size, heads, kv_heads, head_size;
  ops::Visibility visibility;
};

constexpr std::array kShapes{
    Shape{"qwen3.6-27b full", 4096, 4096, 512, 16, 32, 8, 128, {}},
    Shape{"qwen3.6-27b sliding", 4096, 4096, 512, 16, 32, 8, 128, {2048, true}},
    Shape{"qwen3.6-27b-long full", 8192, 8192, 1024, 32, 32, 8, 128, {}},
    Shape{"qwen3.6-27b-long sliding", 8192, 8192, 1024, 32, 32, 8, 128, {2048, true}},
    Shape{"qwen3-0.6b", 4096, 4096, 512, 16, 16, 8, 128, {}},
    Shape{"qwen3-8b, rows of 512", 4096, 512, 512, 16, 32, 8, 128, {}},
    Shape{"heads of 64", 4096, 4096, 512, 16, 9, 3, 64, {}},
};

constexpr std::array kCpuShapes{
    Shape{"SmolLM2, rows of 128", 1024, 128, 256, 8, 9, 3, 64, {}},
    Shape{"SmolLM2, rows of 1024", 1024, 1024, 128, 16, 9, 3, 64, {}},
};

template <class Work>
double milliseconds(at::Device device, Work work) {
  constexpr int kRepeats = 10;
  Event start;
  Event end;
  work();
  start.record(current_stream(device));
  for (int i = 0; i < kRepeats; ++i) work();
  end.record(current_stream(device));
  end.synchronize();
  return start.seconds_until(end) * 1e3 / kRepeats;
}

void time_shape(const ops::Backend& backend, const Shape& shape, const char* path) {
  const at::Tensor drawn = at::randperm(shape.tokens, at::detail::createCPUGenerator(1)).slice(0, 0, shape.blocks);
  const at::Tensor anchors = std::get<0>(drawn.sort()).to(at::kInt);
  const at::Tensor context = anchors % shape.row_length;
  const at::Tensor seen = context.clamp_max(shape.visibility.window > 0 ? shape.visibility.window : shape.tokens);
  const auto gemm_flop = static_cast<double>((seen + shape.block_size).sum().item<int64_t>() * shape.block_size *
                                             shape.heads * shape.head_size * 2);

  const int64_t slots = shape.blocks * shape.block_size;
  const auto random = [&](int64_t length, int64_t heads, std::optional<at::ScalarType> dtype = {}) {
    return at::randn({length, heads, shape.head_size}, backend.tensor_options().dtype(dtype.value_or(backend.dtype())));
  };
  const auto key_values = [&](int64_t length, std::optional<at::ScalarType> dtype = {}) {
    return ops::KeyValues{random(length, shape.kv_heads, dtype), random(length, shape.kv_heads, dtype)};
  };
  const ops::AttentionInputs inputs{
      random(slots, shape.heads),
      key_values(slots),
      key_values(shape.tokens),
      {anchors.to(backend.device()), (anchors - context).to(backend.device()), shape.block_size},
      shape.visibility};
  const ops::AttentionGradients gradients{random(slots, shape.heads), key_values(slots),
                                          key_values(shape.tokens, at::kFloat)};
  const at::Tensor grad_out = random(slots, shape.heads);

  const ops::Attended attended = ops::anchor_attention(backend, inputs);
  std::printf("%-26s %-8s", shape.name, path);
  for (const ops::AttentionAlgorithm algorithm : ops::own_algorithms(shape.head_size)) {
    const double forward = milliseconds(backend.device(), [&] { ops::anchor_attention(backend, inputs, algorithm); });
    std::printf(" %s %7.3f ms %5.4g TFLOP/s  ", backend.device().is_cpu() ? "forward" : name_of(algorithm).c_str(),
                forward, 2 * gemm_flop / forward / 1e9);
    if (backend.device().is_cpu()) break;
  }
  const double backward = milliseconds(
      backend.device(), [&] { ops::anchor_attention_backward(backend, grad_out, inputs, attended, gradients); });
  TORCH_CHECK(backend.device().is_cpu() || backend.all_fused(), "A reference implementation was timed");
  std::printf(" backward %7.3f ms %5.4g TFLOP/s\n", backward, 5 * gemm_flop / backward / 1e9);
  std::fflush(stdout);
}

}  // namespace
}  // namespace blockdraft

int main() {
  using namespace blockdraft;
  if (gpu_count() == 0) {
    for (const Shape& shape : kCpuShapes) time_shape(ops::Backend(at::kCPU, {}), shape, "reference");
    return 0;
  }
  for (const ops::Kernels kernels : {ops::Kernels::kPortable, ops::Kernels::kAuto}) {
    const ops::Backend backend(parse_device("cuda"), {ops::Precision::kBf16, kernels});
    if (kernels == ops::Kernels::kAuto && !backend.may_use_hopper()) break;
    for (const Shape& shape : kShapes) time_shape(backend, shape, backend.may_use_hopper() ? "Hopper" : "portable");
  }
}
