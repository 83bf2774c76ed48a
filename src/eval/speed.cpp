#include "eval/speed.h"

#include <algorithm>

namespace blockdraft {
namespace {

Json time_method(const Target& target, const Speculation& speculation, const std::vector<Prompt>& prompts,
                 const ReplySettings& settings, const std::function<void(int64_t done)>& report) {
  const auto longest = std::ranges::max_element(prompts, {}, [](const Prompt& prompt) { return prompt.tokens.size(); });
  Decoder decoder(target, speculation, settings, std::ssize(longest->tokens));
  double tokens = 0;
  double rounds = 0;
  double seconds = 0;
  for (int64_t i = 0; i < std::ssize(prompts); ++i) {
    const Decoded decoded = decoder.decode(prompts[i], [&](Tokens /*tokens*/) { report(i); });
    tokens += static_cast<double>(decoded.reply.tokens.size() - 1);
    rounds += static_cast<double>(decoded.rounds.size());
    seconds += decoded.seconds;
  }
  return {{"tokens_per_second", tokens / seconds},
          {"round_ms", 1e3 * seconds / rounds},
          {"acceptance_length", tokens / rounds}};
}

}  // namespace

Json time_decoding(const Target& target, const Drafter& drafter, const std::vector<Prompt>& prompts,
                   const std::vector<int64_t>& budgets, const ReplySettings& settings, const Progress& progress) {
  int64_t finished = 0;
  const auto time = [&](const Speculation& speculation) {
    Json timing = time_method(target, speculation, prompts, settings, [&](int64_t done) {
      progress("Timing", finished + done, (std::ssize(budgets) + 1) * std::ssize(prompts));
    });
    finished += std::ssize(prompts);
    return timing;
  };
  const Json plain = time({});
  Json methods = Json::array();
  for (const int64_t budget : budgets) {
    Json timing = time({.drafter = &drafter, .tree_budget = budget});
    timing["tree_budget"] = budget;
    timing["speed_up"] = timing["tokens_per_second"].get<double>() / plain["tokens_per_second"].get<double>();
    methods.push_back(std::move(timing));
  }
  const Json& best =
      *std::ranges::max_element(methods, {}, [](const Json& method) { return method["speed_up"].get<double>(); });
  return {{"prompts", prompts.size()}, {"device", target.backend()->info().name}, {"plain", plain},
          {"methods", methods},        {"best_tree_budget", best["tree_budget"]}, {"speed_up", best["speed_up"]}};
}

}  // namespace blockdraft
