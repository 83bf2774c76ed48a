#include "eval/comparison.h"

#include <map>
#include <numeric>

#include "eval/bootstrap.h"

namespace blockdraft {
namespace {

Total total_of(const ReplyRounds& reply) {
  return {.tokens = std::reduce(reply.rounds.begin(), reply.rounds.end()), .rounds = std::ssize(reply.rounds)};
}

class Pairs {
 public:
  void add(const ReplyRounds& ours, const ReplyRounds& baseline) {
    if (ours.rounds.empty()) return;
    ours_.push_back(total_of(ours));
    baseline_.push_back(total_of(baseline));
  }

  Json describe(Json labels = Json::object()) const {
    const auto difference = [&](std::span<const int64_t> indices) {
      return pooled_ratio(ours_, indices) - pooled_ratio(baseline_, indices);
    };
    std::vector<int64_t> all(ours_.size());
    std::iota(all.begin(), all.end(), 0);
    labels.update({{"difference", all.empty() ? Json() : Json(difference(all))},
                   {"interval", bootstrap_interval(std::ssize(all), difference)}});
    return labels;
  }

 private:
  std::vector<Total> ours_;
  std::vector<Total> baseline_;
};

}  // namespace

Json compare_rounds(const std::vector<ReplyRounds>& ours, const std::vector<ReplyRounds>& baseline) {
  Pairs all;
  std::map<std::string, Pairs> by_source;
  for (size_t i = 0; i < ours.size(); ++i) {
    for (Pairs* pairs : {&all, &by_source[ours[i].source]}) pairs->add(ours[i], baseline.at(i));
  }
  Json comparison = all.describe({{"by_source", Json::array()}});
  for (const auto& [name, pairs] : by_source) comparison["by_source"].push_back(pairs.describe({{"source", name}}));
  return comparison;
}

}  // namespace blockdraft
