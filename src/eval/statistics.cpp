#include "eval/statistics.h"

#include <algorithm>
#include <bit>
#include <map>

#include "base/random.h"

namespace blockdraft {
namespace {

constexpr int kResamples = 1000;
constexpr int kResamplesInTail = 25;
constexpr int64_t kShortestContexts = 128;  // the first group; each later one is twice as long

struct Total {
  int64_t tokens = 0;
  int64_t rounds = 0;

  void operator+=(const Total& other) {
    tokens += other.tokens;
    rounds += other.rounds;
  }
  double ratio() const { return static_cast<double>(tokens) / static_cast<double>(rounds); }
};

/// Some of the rounds, added up by reply. Rounds of one reply are not independent, so replies are what is resampled.
class Group {
 public:
  void add(int64_t reply, int64_t tokens) {
    if (std::exchange(last_reply_, reply) != reply) replies_.emplace_back();
    replies_.back() += {.tokens = tokens, .rounds = 1};
    total_ += {.tokens = tokens, .rounds = 1};
  }

  Json describe(Json labels = Json::object()) const {
    labels.update({{"acceptance_length", replies_.empty() ? Json() : Json(total_.ratio())},
                   {"tokens", total_.tokens},
                   {"rounds", total_.rounds},
                   {"replies", replies_.size()},
                   {"interval", replies_.size() < 2 ? Json() : interval()}});
    return labels;
  }

  Json mean_of_replies() const {
    double sum = 0;
    for (const Total& reply : replies_) sum += reply.ratio();
    return replies_.empty() ? Json() : Json(sum / static_cast<double>(replies_.size()));
  }

  int64_t rounds() const { return total_.rounds; }

 private:
  Json interval() const {
    Random random(0, Purpose::kBenchmark);
    std::vector<double> ratios(kResamples);
    for (double& ratio : ratios) {
      Total resampled;
      for (size_t i = 0; i < replies_.size(); ++i) resampled += replies_[random.below(std::ssize(replies_))];
      ratio = resampled.ratio();
    }
    std::ranges::sort(ratios);
    return {ratios[kResamplesInTail], ratios[kResamples - 1 - kResamplesInTail]};
  }

  std::vector<Total> replies_;
  Total total_;
  int64_t last_reply_ = -1;
};

int64_t context_group(int64_t anchor) {
  return anchor < kShortestContexts ? 0 : static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(anchor)));
}

}  // namespace

Json summarise_rounds(const std::vector<ReplyRounds>& replies, int64_t block_size) {
  Group all;
  std::map<std::string, Group> by_source;
  std::map<int64_t, Group> by_context;
  std::vector<double> by_position(block_size - 1);
  for (int64_t reply = 0; reply < std::ssize(replies); ++reply) {
    Group& source = by_source[replies[reply].source];
    for (int64_t anchor = replies[reply].reply_start; const int32_t tokens : replies[reply].rounds) {
      for (Group* group : {&all, &source, &by_context[context_group(anchor)]}) group->add(reply, tokens);
      for (int32_t position = 0; position + 1 < tokens; ++position) ++by_position[position];
      anchor += tokens;
    }
  }
  for (double& share : by_position) share /= static_cast<double>(std::max<int64_t>(all.rounds(), 1));

  Json summary = all.describe({{"mean_of_replies", all.mean_of_replies()}, {"by_position", by_position}});
  summary["by_source"] = summary["by_context"] = Json::array();
  for (const auto& [name, group] : by_source) summary["by_source"].push_back(group.describe({{"source", name}}));
  for (const auto& [first, group] : by_context) {
    summary["by_context"].push_back(
        group.describe({{"from", first}, {"to", std::max(2 * first, kShortestContexts) - 1}}));
  }
  return summary;
}

}  // namespace blockdraft
