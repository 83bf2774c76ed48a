#include "eval/evaluate.h"

#include <algorithm>
#include <set>

#include "eval/eval_set.h"
#include "eval/replay.h"
#include "eval/speed.h"

namespace blockdraft {
namespace {

Json length_or_null(const RoundCounts& counts) {
  return counts.rounds() > 0 ? Json(counts.acceptance_length()) : Json();
}

/// Evenly over the list, and so over its sources.
std::vector<Prompt> spread(const std::vector<Prompt>& prompts, int64_t count) {
  std::vector<Prompt> chosen(std::min(count, std::ssize(prompts)));
  for (size_t i = 0; i < chosen.size(); ++i) chosen[i] = prompts[i * prompts.size() / chosen.size()];
  return chosen;
}

}  // namespace

Json evaluate(const Target& target, const Drafter& drafter, const std::vector<Prompt>& prompts,
              const std::vector<std::string>& sources, const EvalSettings& settings, const Progress& progress) {
  std::set<int64_t> distinct(settings.tree_budgets.begin(), settings.tree_budgets.end());
  distinct.insert(kChain);
  std::ranges::for_each(distinct, check_tree_budget);
  const std::vector<int64_t> budgets(distinct.begin(), distinct.end());
  const int64_t drafts = drafter.config().drafts();
  const std::vector<Reply> replies = write_replies(std::bind_front(generate_replies, std::cref(target)), prompts,
                                                   settings.replies, "Writing replies", progress);

  for (size_t i = 0; i < replies.size(); ++i) {
    require(!replies[i].tokens.empty(), "Prompt ", i + 1, ", from ", sources.at(i),
            ", makes the target's states infinite or NaN. Leave it out, or check the target's weights.");
  }

  std::vector<std::vector<ReplyRounds>> rounds(budgets.size());
  RoundCounts lookup(drafts);
  std::vector<RoundCounts> without_loops(budgets.size(), lookup);
  RoundCounts lookup_without_loops(drafts);
  int64_t looping = 0;
  const int64_t trained_length = drafter.config().trained_length;
  int64_t too_long = 0;
  std::vector<Prompt> with_rounds;
  for (int64_t i = 0; i < std::ssize(prompts); ++i) {
    progress("Replaying drafts", i, std::ssize(prompts));
    for (auto& method : rounds) method.emplace_back();
    if (replies[i].tokens.size() > 1) {
      const Row row = prompt_with_reply(prompts[i].tokens, replies[i].tokens);
      const EvalSet one({row}, std::ssize(row.tokens));
      const Tensor accepted = accepted_drafts(target, drafter, one.batches()[0], budgets);
      for (int64_t method = 0; method < std::ssize(budgets); ++method) {
        rounds[method].back() = one.replay(0, accepted[method]).front();
        if (one.looping() == 0) without_loops[method].add(rounds[method].back().rounds);
      }
      lookup += one.lookup_rounds(drafts);
      if (one.looping() == 0) lookup_without_loops += one.lookup_rounds(drafts);
      looping += one.looping();
      if (trained_length > 0 && std::ssize(row.tokens) > trained_length) ++too_long;
      with_rounds.push_back(prompts[i]);
    }
    for (auto& method : rounds) method.back().source = sources.at(i);
  }
  require(!with_rounds.empty(), "Every reply ended with its first token, so nothing was drafted. Raise ",
          "--max-new-tokens, or check that the prompts use the target's chat template.");

  Json methods = Json::array();
  for (size_t i = 0; i < budgets.size(); ++i) {
    methods.push_back(summarise_rounds(rounds[i], drafts));
    methods.back()["tree_budget"] = budgets[i];
    methods.back()["acceptance_length_without_loops"] = length_or_null(without_loops[i]);
  }
  Json result{{"block_size", drafter.config().block_size},
              {"prompts", prompts.size()},
              {"cut_off", std::ranges::count_if(replies, &Reply::cut_off)},
              {"looping", looping},
              {"trained_length", trained_length > 0 ? Json(trained_length) : Json()},
              {"beyond_trained_length", too_long},
              {"lookup_acceptance_length", lookup.acceptance_length()},
              {"lookup_acceptance_length_without_loops", length_or_null(lookup_without_loops)},
              {"methods", methods}};
  if (settings.timed_prompts > 0) {
    const std::vector<Prompt> timed = spread(with_rounds, settings.timed_prompts);
    result["speed"] = time_decoding(target, drafter, timed, budgets, settings.replies, progress);
  }
  return result;
}

}  // namespace blockdraft
