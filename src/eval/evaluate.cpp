#include "eval/evaluate.h"

#include <algorithm>
#include <ranges>
#include <set>

#include "eval/batch_speed.h"
#include "eval/block_sizes.h"
#include "eval/comparison.h"
#include "eval/eval_set.h"
#include "eval/mtp_baseline.h"
#include "eval/replay.h"
#include "eval/speed.h"

namespace blockdraft {
namespace {

/// The rounds that one drafter takes, and its baseline.
struct Replayed {
  std::vector<Rounds> methods;      // for each tree budget
  std::vector<Rounds> other_sizes;  // of the chain, for each block size besides the trained one
  Rounds lookup;

  const Rounds& chain() const { return methods.front(); }
};

/// `sizes` is from `load_at_block_sizes`.
Replayed replay_all(const Target& target, std::span<const Drafter> sizes, const EvalPrompts& data,
                    std::span<const int64_t> budgets, const std::function<void(int64_t done)>& report) {
  const Rounds blank = data.blank_rounds();
  Replayed replayed{std::vector(budgets.size(), blank), std::vector(sizes.size() - 1, blank), blank};
  const Drafter& trained = sizes.front();
  for (int64_t i = 0; i < std::ssize(blank); ++i) {
    report(i);
    if (!has_rounds(data.replies[i])) continue;
    const Row row = prompt_with_reply(data.prompts[i].tokens, data.replies[i].tokens);
    const EvalSet one({row}, std::ssize(row.tokens));
    const Tensor features = row_features(target, trained.config(), one.batches()[0]);
    const auto replay = [&](const Drafter& drafter, std::span<const int64_t> with_budgets, std::span<Rounds> into) {
      const Tensor accepted = accepted_drafts(drafter, one.batches()[0], features, with_budgets);
      for (int64_t method = 0; method < std::ssize(into); ++method) {
        into[method][i].rounds = one.replay(0, accepted[method]).front().rounds;
      }
    };
    replay(trained, budgets, replayed.methods);
    for (size_t size = 1; size < sizes.size(); ++size) {
      replay(sizes[size], std::array{kChain}, std::span(replayed.other_sizes).subspan(size - 1, 1));
    }
    replayed.lookup[i].rounds = lookup_rounds(row.tokens, blank[i].reply_start, trained.config().drafts() + 1);
  }
  return replayed;
}

Json length_without_loops(const Rounds& rounds, const std::vector<bool>& looping, int64_t drafts) {
  RoundCounts counts(drafts);
  for (size_t i = 0; i < rounds.size(); ++i) {
    if (!looping[i]) counts.add(rounds[i].rounds);
  }
  return counts.rounds() > 0 ? Json(counts.acceptance_length()) : Json();
}

Json by_block_size(std::span<const Drafter> sizes, const Replayed& replayed) {
  Json list = Json::array();
  for (size_t i = 0; i < sizes.size(); ++i) {
    const DrafterConfig& config = sizes[i].config();
    list.push_back(summarise_rounds(i == 0 ? replayed.chain() : replayed.other_sizes[i - 1], config.drafts()));
    list.back().update({{"block_size", config.block_size}, {"drafts", config.drafts()}});
  }
  std::sort(list.begin(), list.end(), [](const Json& a, const Json& b) { return a["drafts"] < b["drafts"]; });
  return list;
}

Json describe(std::span<const Drafter> sizes, const Replayed& replayed, const EvalPrompts& data,
              std::span<const int64_t> budgets) {
  const DrafterConfig& config = sizes.front().config();
  std::vector<bool> looping;
  int64_t too_long = 0;
  for (size_t i = 0; i < data.replies.size(); ++i) {
    const Reply& reply = data.replies[i];
    const int64_t length = std::ssize(data.prompts[i].tokens) + std::ssize(reply.tokens);
    looping.push_back(loops(reply.tokens));
    if (has_rounds(reply) && config.trained_length > 0 && length > config.trained_length) ++too_long;
  }
  Json methods = Json::array();
  for (size_t i = 0; i < budgets.size(); ++i) {
    methods.push_back(summarise_rounds(replayed.methods[i], config.drafts()));
    methods.back()["tree_budget"] = budgets[i];
    methods.back()["acceptance_length_without_loops"] =
        length_without_loops(replayed.methods[i], looping, config.drafts());
  }
  const Json lookup = summarise_rounds(replayed.lookup, config.drafts());
  return {{"block_size", config.block_size},
          {"prompts", data.prompts.size()},
          {"cut_off", std::ranges::count_if(data.replies, &Reply::cut_off)},
          {"looping", std::ranges::count(looping, true)},
          {"trained_length", config.trained_length > 0 ? Json(config.trained_length) : Json()},
          {"beyond_trained_length", too_long},
          {"lookup_acceptance_length", lookup["acceptance_length"]},
          {"lookup_acceptance_length_without_loops", length_without_loops(replayed.lookup, looping, config.drafts())},
          {"lookup", lookup},
          {"gain_over_lookup", compare_rounds(replayed.chain(), replayed.lookup)},
          {"methods", methods},
          {"by_block_size", by_block_size(sizes, replayed)}};
}

void require_usable_replies(const EvalPrompts& data) {
  for (size_t i = 0; i < data.prompts.size(); ++i) {
    require(!data.replies.at(i).tokens.empty(), "Prompt ", i + 1, ", from ", data.sources.at(i),
            ", makes the target's states infinite or NaN. Leave it out, or check the target's weights.");
  }
  require(std::ranges::any_of(data.replies, has_rounds),
          "Every reply ended with its first token, so nothing was drafted. Raise --max-new-tokens, or check that the ",
          "prompts use the target's chat template.");
}

/// Evenly over those whose replies have rounds, and so over the sources.
std::vector<Prompt> prompts_to_time(const EvalPrompts& data, int64_t count) {
  std::vector<size_t> usable;
  for (size_t i = 0; i < data.replies.size(); ++i) {
    if (has_rounds(data.replies[i])) usable.push_back(i);
  }
  std::vector<Prompt> chosen(std::min(count, std::ssize(usable)));
  for (size_t i = 0; i < chosen.size(); ++i) chosen[i] = data.prompts[usable[i * usable.size() / chosen.size()]];
  return chosen;
}

int64_t most_drafts(const std::vector<std::vector<Drafter>>& drafters) {
  int64_t most = 0;
  for (const Drafter& size : drafters | std::views::join) most = std::max(most, size.config().drafts());
  return most;
}

}  // namespace

Json evaluate(const Target& target, const std::vector<Path>& drafter_folders, EvalPrompts data,
              const EvalSettings& settings, const Progress& progress) {
  std::set<int64_t> distinct(settings.tree_budgets.begin(), settings.tree_budgets.end());
  distinct.insert(kChain);
  std::ranges::for_each(distinct, check_tree_budget);
  const std::vector<int64_t> budgets(distinct.begin(), distinct.end());

  // Before the replies, whose batch takes the memory that is left.
  std::vector<std::vector<Drafter>> drafters;
  for (const Path& folder : drafter_folders) {
    const bool is_last = drafters.size() + 1 == drafter_folders.size();
    drafters.push_back(load_at_block_sizes(folder, target, is_last ? settings.served_drafts : 0));
  }
  if (data.replies.empty()) {
    data.replies = write_replies(std::bind_front(generate_replies, std::cref(target)), data.prompts, settings.replies,
                                 "Writing replies", progress);
  }
  require_usable_replies(data);
  const MtpBaseline mtp(target, settings.target_folder, data, most_drafts(drafters), progress);

  Json results = Json::array();
  std::vector<Rounds> earlier_chains;
  const int64_t prompts = std::ssize(data.prompts);
  for (const std::vector<Drafter>& sizes : drafters) {
    const Replayed replayed = replay_all(target, sizes, data, budgets, [&](int64_t done) {
      progress("Replaying drafts", std::ssize(results) * prompts + done, std::ssize(drafters) * prompts);
    });
    Json result = describe(sizes, replayed, data, budgets);
    result.update(mtp.describe(sizes, replayed.chain()));
    Json& gains = result["gain_over_drafters"] = Json::array();
    for (const Rounds& earlier : earlier_chains) gains.push_back(compare_rounds(replayed.chain(), earlier));
    earlier_chains.push_back(replayed.chain());
    if (settings.timed_prompts > 0) {
      const std::vector<Prompt> timed = prompts_to_time(data, settings.timed_prompts);
      result["speed"] = time_decoding(target, sizes.front(), timed, budgets, settings.replies, progress);
    }
    results.push_back(std::move(result));
  }
  if (!settings.concurrencies.empty()) {
    const std::vector<Json> times =
        time_batches(target, drafters, data, settings.concurrencies, settings.replies.sampling, progress);
    for (size_t i = 0; i < times.size(); ++i) results[i]["batch_speed"] = times[i];
  }
  return results;
}

}  // namespace blockdraft
