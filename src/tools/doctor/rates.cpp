#include "tools/doctor/rates.h"

#include <ATen/Functions.h>

#include "ops/gemm/linear.h"

namespace blockdraft::doctor {
namespace {

constexpr double kGemmSeconds = 1;  // a GPU's clock takes a while to fall to its power limit
constexpr double kMemorySeconds = 0.2;
constexpr int64_t kMemoryBytes = 256 << 20;  // more than any cache

}  // namespace

double calls_per_second(at::Device device, double seconds, const std::function<void()>& enqueue) {
  const int calls_per_wait = device.is_cpu() ? 1 : 8;
  enqueue();
  synchronize(current_stream(device));
  const double started = now_seconds();
  double calls = 0;
  while (calls == 0 || now_seconds() - started < seconds) {
    for (int call = 0; call < calls_per_wait; ++call) enqueue();
    synchronize(current_stream(device));
    calls += calls_per_wait;
  }
  return calls / (now_seconds() - started);
}

double measure_flops(at::Device device) {
  const c10::DeviceGuard guard(device);
  const ops::Backend backend(device, {ops::parse_precision("", device)});
  const int64_t side = device.is_cpu() ? 1024 : 8192;
  const at::Tensor x = at::randn({side, side}, backend.tensor_options());
  const ops::Linear layer{at::randn_like(x)};
  return 2 * std::pow(side, 3) * calls_per_second(device, kGemmSeconds, [&] { ops::linear(backend, x, layer); });
}

double measure_memory_bytes_per_second(at::Device device) {
  const c10::DeviceGuard guard(device);
  const at::Tensor values = at::ones({kMemoryBytes / 4}, at::device(device).dtype(at::kFloat));
  return 2 * kMemoryBytes * calls_per_second(device, kMemorySeconds, [&] { values.neg_(); });
}

}  // namespace blockdraft::doctor
