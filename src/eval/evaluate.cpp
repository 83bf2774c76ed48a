#include "eval/evaluate.h"

#include <algorithm>
#include <set>

#include "eval/replay.h"
#include "generate/replies.h"
#include "eval/statistics.h"

namespace blockdraft {
namespace {

std::vector<Reply> write_replies(const Target& target, const std::vector<Prompt>& prompts,
                                 const ReplySettings& settings, const Progress& progress) {
  std::vector<Reply> replies(prompts.size());
  int64_t done = 0;
  const auto on_reply = [&](int64_t index, Reply reply) {
    replies[index] = std::move(reply);
    ++done;
  };
  generate_replies(target, prompts, settings, on_reply,
                   {.on_step = [&] { progress("Writing replies", done, std::ssize(prompts)); }});
  return replies;
}

/// Really decodes. The prefill and its token are left out.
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

Json time_methods(const Target& target, const Drafter& drafter, const std::vector<Prompt>& prompts,
                  const std::set<int64_t>& budgets, const ReplySettings& settings, const Progress& progress) {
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

/// Evenly over the list, and so over its sources.
std::vector<Prompt> spread(const std::vector<Prompt>& prompts, int64_t count) {
  std::vector<Prompt> chosen(std::min(count, std::ssize(prompts)));
  for (size_t i = 0; i < chosen.size(); ++i) chosen[i] = prompts[i * prompts.size() / chosen.size()];
  return chosen;
}

}  // namespace

Json assess(const Target& target, const Drafter& drafter, const std::vector<Prompt>& prompts,
            const std::vector<std::string>& sources, const AssessmentSettings& settings, const Progress& progress) {
  std::set<int64_t> distinct(settings.tree_budgets.begin(), settings.tree_budgets.end());
  distinct.insert(kChain);
  std::ranges::for_each(distinct, check_tree_budget);
  const std::vector<int64_t> budgets(distinct.begin(), distinct.end());
  const int64_t block_size = drafter.config().drafts() + 1;  // the anchor and its drafts
  const std::vector<Reply> replies = write_replies(target, prompts, settings.replies, progress);

  std::vector<std::vector<ReplyRounds>> rounds(budgets.size());
  std::vector<ReplyRounds> lookup;
  std::vector<Prompt> with_rounds;
  for (int64_t i = 0; i < std::ssize(prompts); ++i) {
    progress("Replaying drafts", i, std::ssize(prompts));
    const auto start = std::ssize(prompts[i].tokens);
    std::vector<int32_t> text = prompts[i].tokens;
    text.insert(text.end(), replies[i].tokens.begin(), replies[i].tokens.end());
    for (auto method = rounds.begin(); auto& replayed : replay_budgets(target, drafter, text, start, budgets)) {
      (method++)->push_back({sources.at(i), start, std::move(replayed)});
    }
    lookup.push_back({sources.at(i), start, lookup_rounds(text, start, block_size)});
    if (replies[i].tokens.size() > 1) with_rounds.push_back(prompts[i]);
  }
  require(!with_rounds.empty(), "Every reply ended with its first token, so nothing was drafted. Raise ",
          "--max-new-tokens, or check that the prompts use the target's chat template.");

  Json methods = Json::array();
  for (size_t i = 0; i < budgets.size(); ++i) {
    methods.push_back(summarise_rounds(rounds[i], block_size));
    methods.back()["tree_budget"] = budgets[i];
  }
  Json result{{"block_size", drafter.config().block_size},
              {"prompts", prompts.size()},
              {"cut_off", std::ranges::count_if(replies, &Reply::cut_off)},
              {"looping", std::ranges::count_if(replies, loops, &Reply::tokens)},
              {"lookup_acceptance_length", summarise_rounds(lookup, block_size)["acceptance_length"]},
              {"methods", methods}};
  if (settings.timed_prompts > 0) {
    const std::vector<Prompt> timed = spread(with_rounds, settings.timed_prompts);
    result["speed"] = time_methods(target, drafter, timed, distinct, settings.replies, progress);
  }
  return result;
}

}  // namespace blockdraft
