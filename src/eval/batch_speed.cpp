#include "eval/batch_speed.h"

#include <algorithm>

#include "base/transfer.h"
#include "eval/full_batch.h"
#include "generate/batch_size.h"

namespace blockdraft {
namespace {

constexpr int64_t kSetUpSteps = 3;  // which tune and capture
/// Plain steps write their recurrent states only now and then, so steps are timed in groups that hold one write each.
constexpr int64_t kStepsInGroup = ops::kStepsPerWrite;
constexpr int64_t kGroups = 5;
constexpr int64_t kSteps = kSetUpSteps + kGroups * kStepsInGroup;

/// Memory is kept free for the activations of a prefill's pass, so a step may have no more tokens than that.
bool fits(const Target& target, const Drafter* drafter, const TokenLists& texts) {
  const ops::Backend& backend = *target.backend();
  const int64_t most_tokens = BatchLimits::on(backend.device()).prefill_tokens;
  const DrafterConfig* config = drafter != nullptr ? &drafter->config() : nullptr;
  if (config != nullptr && std::ssize(texts) * (config->drafts() + 1) > most_tokens) return false;
  return CacheRoom(target, config, most_tokens).holds(FullBatch::size_for(target, drafter, texts, kSteps));
}

/// From the median group, so that a stall of the machine does not count. The host waits only at the end.
double round_seconds(const Target& target, const Drafter* drafter, const Sampling& sampling, const TokenLists& texts,
                     const std::function<void()>& on_step) {
  const std::vector<c10::Stream> streams = target.new_streams();
  const OnStreams on_streams(streams);
  FullBatch batch(target, drafter, sampling, texts, kSteps);
  const auto run = [&](int64_t steps) {
    for (int64_t step = 0; step < steps; ++step, on_step()) batch.step();
    return record_event(streams.front());
  };
  std::vector<Event> ends{run(kSetUpSteps)};
  while (std::ssize(ends) <= kGroups) ends.push_back(run(kStepsInGroup));
  ends.back().synchronize();
  std::array<double, kGroups> seconds{};
  for (int64_t group = 0; group < kGroups; ++group) seconds[group] = ends[group].seconds_until(ends[group + 1]);
  std::ranges::sort(seconds);
  return seconds[kGroups / 2] / kStepsInGroup;
}

}  // namespace

TokenLists texts_in_flight(const EvalPrompts& data, int64_t count) {
  const auto anchors_in = [&](size_t reply) { return std::ssize(data.replies[reply].tokens) - 1; };
  int64_t anchors = 0;
  for (size_t reply = 0; reply < data.replies.size(); ++reply) anchors += anchors_in(reply);
  TokenLists texts;
  size_t reply = 0;
  int64_t earlier = 0;  // anchors in the replies before `reply`
  for (int64_t request = 0; request < count; ++request) {
    const int64_t anchor = (2 * request + 1) * anchors / (2 * count);
    while (anchor >= earlier + anchors_in(reply)) earlier += anchors_in(reply++);
    std::vector<int32_t>& text = texts.emplace_back(data.prompts[reply].tokens);
    std::copy_n(data.replies[reply].tokens.begin(), anchor - earlier, std::back_inserter(text));
  }
  return texts;
}

std::vector<Json> time_batches(const Target& target, const std::vector<std::vector<Drafter>>& drafters,
                               const EvalPrompts& data, std::span<const int64_t> concurrencies,
                               const Sampling& sampling, const Progress& progress) {
  int64_t methods = 1;
  for (const auto& sizes : drafters) methods += std::ssize(sizes);
  int64_t done = 0;
  const auto report = [&] { progress("Timing batches", done, methods * std::ssize(concurrencies)); };

  std::vector<Json> results(drafters.size(), {{"device", target.backend()->info().name}, {"rounds", Json::array()}});
  for (const int64_t concurrency : concurrencies) {
    const TokenLists texts = texts_in_flight(data, concurrency);
    const auto time = [&](const Drafter* drafter) {
      report();
      Json timing{{"concurrency", concurrency},
                  {"drafts", drafter != nullptr ? drafter->config().drafts() : 0},
                  {"round_ms", nullptr}};
      if (fits(target, drafter, texts))
        timing["round_ms"] = 1e3 * round_seconds(target, drafter, sampling, texts, report);
      ++done;
      return timing;
    };
    const Json plain = time(nullptr);
    for (size_t i = 0; i < drafters.size(); ++i) {
      results[i]["rounds"].push_back(plain);
      for (const Drafter& size : drafters[i]) results[i]["rounds"].push_back(time(&size));
    }
  }
  return results;
}

}  // namespace blockdraft
