#include "eval/statistics.h"

#include <algorithm>
#include <bit>
#include <map>
#include <numeric>

#include "eval/bootstrap.h"

namespace blockdraft {
namespace {

constexpr int64_t kShortestContexts = 128;  // the first group; each later one is twice as long

/// Some of the rounds, added up by reply.
class Group {
 public:
  void add(int64_t reply, int64_t tokens) {
    if (std::exchange(last_reply_, reply) != reply) replies_.emplace_back();
    replies_.back() += {.tokens = tokens, .rounds = 1};
    total_ += {.tokens = tokens, .rounds = 1};
  }

  Json describe(Json labels = Json::object()) const {
    const auto ratio = [&](std::span<const int64_t> indices) { return pooled_ratio(replies_, indices); };
    labels.update({{"acceptance_length", replies_.empty() ? Json() : Json(total_.ratio())},
                   {"tokens", total_.tokens},
                   {"rounds", total_.rounds},
                   {"replies", replies_.size()},
                   {"interval", bootstrap_interval(std::ssize(replies_), ratio)}});
    return labels;
  }

  Json mean_of_replies() const {
    double sum = 0;
    for (const Total& reply : replies_) sum += reply.ratio();
    return replies_.empty() ? Json() : Json(sum / static_cast<double>(replies_.size()));
  }

 private:
  std::vector<Total> replies_;
  Total total_;
  int64_t last_reply_ = -1;
};

int64_t context_group(int64_t anchor) {
  return anchor < kShortestContexts ? 0 : static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(anchor)));
}

}  // namespace

void RoundCounts::add(const std::vector<int32_t>& rounds) {
  for (const int32_t length : rounds) ++by_length_[length];
}

RoundCounts& RoundCounts::operator+=(const RoundCounts& other) {
  std::ranges::transform(by_length_, other.by_length_, by_length_.begin(), std::plus());
  return *this;
}

int64_t RoundCounts::rounds() const { return std::reduce(by_length_.begin(), by_length_.end()); }

double RoundCounts::acceptance_length() const {
  Total total{.rounds = rounds()};
  for (int64_t length = 1; length < std::ssize(by_length_); ++length) total.tokens += length * by_length_[length];
  return total.rounds > 0 ? total.ratio() : 1;
}

std::vector<double> RoundCounts::acceptance_by_position() const {
  std::vector<double> shares;
  for (int64_t length = 2; length < std::ssize(by_length_); ++length) {
    const int64_t reached = std::reduce(by_length_.begin() + length, by_length_.end());
    shares.push_back(static_cast<double>(reached) / static_cast<double>(std::max<int64_t>(rounds(), 1)));
  }
  return shares;
}

Json summarise_rounds(const std::vector<ReplyRounds>& replies, int64_t drafts) {
  Group all;
  std::map<std::string, Group> by_source;
  std::map<int64_t, Group> by_context;
  RoundCounts counts(drafts);
  for (int64_t reply = 0; reply < std::ssize(replies); ++reply) {
    counts.add(replies[reply].rounds);
    Group& source = by_source[replies[reply].source];
    for (int64_t anchor = replies[reply].reply_start; const int32_t tokens : replies[reply].rounds) {
      for (Group* group : {&all, &source, &by_context[context_group(anchor)]}) group->add(reply, tokens);
      anchor += tokens;
    }
  }

  Json summary =
      all.describe({{"mean_of_replies", all.mean_of_replies()}, {"by_position", counts.acceptance_by_position()}});
  summary["by_source"] = summary["by_context"] = Json::array();
  for (const auto& [name, group] : by_source) summary["by_source"].push_back(group.describe({{"source", name}}));
  for (const auto& [first, group] : by_context) {
    summary["by_context"].push_back(
        group.describe({{"from", first}, {"to", std::max(2 * first, kShortestContexts) - 1}}));
  }
  return summary;
}

}  // namespace blockdraft
