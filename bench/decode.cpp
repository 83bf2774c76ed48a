// What a round of decoding costs, with random weights of a workload's shapes.
//   bench_decode WORKLOAD [CONTEXT [PRECISION [ARCH [profile]]]]
#include <cstdio>
#include <deque>
#include <map>
#include <numeric>

#include <torch/csrc/autograd/profiler_kineto.h>

#include "generate/decoder.h"
#include "target/cost.h"
#include "tools/workloads.h"
#include "train/config/run_config.h"

namespace blockdraft {
namespace {

constexpr int64_t kRounds = 30;

/// Bytes read and written by a large copy, in a second.
double measure_bandwidth(at::Device device) {
  const Tensor from = at::randn({int64_t{1} << 29}, device);
  const Tensor to = from.clone();
  Event start;
  Event end;
  start.record(current_stream(device));
  for (int i = 0; i < 20; ++i) to.copy_(from);
  end.record(current_stream(device));
  end.synchronize();
  return 20 * 2 * static_cast<double>(from.nbytes()) / start.seconds_until(end);
}

/// The layers, the head and the keys and values, read once; the recurrent states, read and written.
double bytes_of_plain_step(const Target& target, int64_t context) {
  const TargetConfig& config = target.config();
  const int64_t cached = 2 * config.layers_with<AttentionSpec>() * config.kv_heads * config.head_size * context;
  const int64_t states =
      config.layers_with<DeltaNetSpec>() * config.delta_shape().key_size * config.delta_shape().value_width();
  return static_cast<double>(target_cost(config, target.backend()->precision(), config.layers, 1).layer_bytes +
                             target.vocabulary().head.weight.nbytes() + 2 * cached + 2 * 4 * states);
}

/// From each round's tokens to the next one's, sorted.
std::vector<double> round_seconds(Decoder& decoder, const Prompt& prompt) {
  std::vector<double> times;
  decoder.decode(prompt, [&](Tokens /*tokens*/) { times.push_back(now_seconds()); });
  std::adjacent_difference(times.begin(), times.end(), times.begin());
  times.erase(times.begin());
  std::ranges::sort(times);
  return times;
}

/// Each kernel's time in a round. The profiler starts once the prefill is over.
void print_profile(Decoder& decoder, const Prompt& prompt) {
  namespace profiler = torch::autograd::profiler;
  const profiler::ProfilerConfig config(profiler::ProfilerState::KINETO);
  const std::set activities{profiler::ActivityType::CUDA};
  profiler::prepareProfiler(config, activities);
  bool started = false;
  const Decoded decoded = decoder.decode(prompt, [&](Tokens /*tokens*/) {
    if (!std::exchange(started, true)) profiler::enableProfiler(config, activities);
  });
  const auto rounds = static_cast<double>(decoded.rounds.size());
  const auto result = profiler::disableProfiler();
  std::map<std::string, std::pair<double, double>> kernels;
  for (const auto& event : result->events()) {
    if (event.deviceType() != at::kCUDA && event.name() != "cudaGraphLaunch") continue;
    kernels[event.name()].first += static_cast<double>(event.durationNs()) / 1e3 / rounds;
    kernels[event.name()].second += 1 / rounds;
  }
  std::printf("  A round under the profiler, %.3f ms:\n", 1e3 * decoded.seconds / rounds);
  for (const auto& [name, cost] : kernels) {
    if (cost.first > 20) std::printf("    %8.1f us %6.1f calls  %.110s\n", cost.first, cost.second, name.c_str());
  }
}

void run(const std::string& workload, int64_t context, const std::string& precision, const std::string& arch,
         bool profile) {
  const at::Device device = parse_device("cuda");
  const auto backend =
      std::make_shared<ops::Backend>(device, ops::BackendOptions{ops::parse_precision(precision, device)});
  const double bandwidth = measure_bandwidth(device);
  const Workload shapes = find_workload(workload, {{"arch", arch}});
  const Target target = Target::random(shapes.target, backend, 0);
  const Drafter drafter = Drafter::random(resolve(shapes.settings, shapes.target).drafter, target, 0);
  Prompt prompt;
  Random random(0, Purpose::kBenchmark);
  while (std::ssize(prompt.tokens) < context)
    prompt.tokens.push_back(static_cast<int32_t>(random.below(shapes.target.vocabulary)));
  std::printf("%s in %s after %ld tokens, on %s, which copies %.0f GB/s\n", workload.c_str(), precision.c_str(),
              context, backend->info().name.c_str(), bandwidth / 1e9);

  double plain = 0;
  std::deque<Decoder> decoders;
  for (const auto& [name, speculation] :
       {std::pair("plain", Speculation{}), {"chain", {&drafter}}, {"tree 63", {&drafter, 63}}}) {
    Decoder& decoder =
        decoders.emplace_back(target, speculation, ReplySettings{.max_new_tokens = kRounds + 1}, context);
    const std::vector<double> seconds = round_seconds(decoder, prompt);
    const double median = seconds[seconds.size() / 2];
    std::printf("  %-8s %7.3f ms (%.3f to %.3f)  ", name, 1e3 * median, 1e3 * seconds.front(), 1e3 * seconds.back());
    if (speculation.drafter == nullptr) {
      plain = median;
      const double rate = bytes_of_plain_step(target, context) / plain;
      std::printf("%.0f GB/s, %.1f%% of the copy's\n", rate / 1e9, 100 * rate / bandwidth);
    } else {
      std::printf("%.3f plain steps\n", median / plain);
    }
    std::fflush(stdout);
  }
  for (Decoder& decoder : decoders) {
    if (profile) print_profile(decoder, prompt);
  }
  TORCH_CHECK(backend->all_fused(), "An op took its reference implementation: ", Json(backend->paths()).dump());
}

}  // namespace
}  // namespace blockdraft

int main(int count, char** values) try {
  std::vector<std::string> arguments{"qwen3-8b", "1024", "bf16", "dflash", ""};
  std::copy_n(values + 1, std::min<size_t>(count - 1, arguments.size()), arguments.begin());
  blockdraft::run(arguments[0], std::stol(arguments[1]), arguments[2], arguments[3], arguments[4] == "profile");
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 2;
}
