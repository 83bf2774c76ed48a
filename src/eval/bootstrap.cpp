#include "eval/bootstrap.h"

#include <algorithm>

#include "base/random.h"

namespace blockdraft {
namespace {

constexpr int kResamples = 1000;
constexpr int kResamplesInTail = 25;

}  // namespace

double pooled_ratio(std::span<const Total> replies, std::span<const int64_t> indices) {
  Total total;
  for (const int64_t index : indices) total += replies[index];
  return total.ratio();
}

Json bootstrap_interval(int64_t replies, const std::function<double(std::span<const int64_t>)>& figure) {
  if (replies < 2) return {};
  Random random(0, Purpose::kBenchmark);
  std::vector<int64_t> indices(replies);
  std::vector<double> figures(kResamples);
  for (double& resampled : figures) {
    std::ranges::generate(indices, [&] { return random.below(replies); });
    resampled = figure(indices);
  }
  std::ranges::sort(figures);
  return {figures[kResamplesInTail], figures[kResamples - 1 - kResamplesInTail]};
}

}  // namespace blockdraft
