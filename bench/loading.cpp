// Loads a checkpoint of Qwen3.6-27B's shapes, and reports the host memory that this took beside the page cache.
// The checkpoint is a sparse file of zeros, so the time leaves out the disk.
// Usage: bench_loading NEW_FOLDER [DEVICE] [LAYERS]
#include <atomic>
#include <cstdio>
#include <fstream>
#include <thread>

#include <c10/util/accumulate.h>

#include "base/arithmetic.h"
#include "target/cost.h"
#include "target/target.h"

namespace blockdraft::bench {
namespace {

constexpr const char* kConfig = R"({"model_type": "qwen3_5_text", "num_hidden_layers": 64, "hidden_size": 5120,
    "intermediate_size": 17408, "num_attention_heads": 24, "linear_num_value_heads": 48})";

void write_hollow_checkpoint(const Path& folder) {
  write_atomically(folder / "config.json", kConfig);
  const TargetConfig config = TargetConfig::read(folder);
  Inventory inventory;
  read_vocabulary(inventory, config, /*tied=*/false);
  for (int64_t layer = 0; layer < config.layers; ++layer) read_layer(inventory, config, layer);
  read_final_norm(inventory, config);
  Json header;
  int64_t end = 0;
  for (const auto& [spec, storage] : inventory.entries()) {
    const int64_t begin = std::exchange(end, end + 2 * c10::multiply_integers(spec.shape));
    header[spec.name] = {{"dtype", "BF16"}, {"shape", spec.shape}, {"data_offsets", {begin, end}}};
  }
  std::string text = header.dump();
  text.resize(round_up(std::ssize(text), 8), ' ');
  const uint64_t size = text.size();
  const Path file = folder / "model.safetensors";
  write_atomically(file, std::array{std::as_bytes(std::span(&size, 1)), std::as_bytes(std::span(text))});
  std::filesystem::resize_file(file, sizeof size + size + end);
}

/// Resident memory that no file backs.
int64_t own_bytes() {
  std::ifstream status("/proc/self/status");
  int64_t kib = 0;
  for (std::string word; status >> word;) {
    if (int64_t value = 0; (word == "RssAnon:" || word == "RssShmem:") && status >> value) kib += value;
  }
  return kib * 1024;
}

void measure(const Path& folder, at::Device device, int64_t layers) {
  const auto backend = std::make_shared<ops::Backend>(device, ops::BackendOptions{ops::Precision::kBf16});
  std::atomic<int64_t> peak = 0;
  const std::jthread sampler([&](const std::stop_token& stop) {
    for (; !stop.stop_requested(); std::this_thread::sleep_for(std::chrono::milliseconds(2))) {
      peak = std::max(peak.load(), own_bytes());
    }
  });
  const double start = now_seconds();
  const Target target = Target::load(folder, backend, layers);
  const TargetCost cost = target_cost(target.config(), backend->precision(), layers, 1);
  std::printf("%.2f GiB of weights in %.1f s; peak host memory %.2f GiB; device memory %.2f GiB\n",
              static_cast<double>(cost.layer_bytes + cost.vocabulary_bytes) / kGiB, now_seconds() - start,
              static_cast<double>(peak) / kGiB, static_cast<double>(memory_use(device).peak_reserved) / kGiB);
}

}  // namespace
}  // namespace blockdraft::bench

int main(int count, char** arguments) try {
  using namespace blockdraft;
  if (count < 2 || !std::filesystem::create_directory(arguments[1])) {
    std::fputs("Usage: bench_loading NEW_FOLDER [DEVICE] [LAYERS]\n", stderr);
    return 2;
  }
  bench::write_hollow_checkpoint(arguments[1]);
  bench::measure(arguments[1], parse_device(count > 2 ? arguments[2] : ""), count > 3 ? std::stoll(arguments[3]) : 64);
  std::filesystem::remove_all(arguments[1]);
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 2;
}
