#include "eval/mtp_baseline.h"

#include <set>

#include "eval/acceptance.h"
#include "eval/comparison.h"
#include "eval/eval_set.h"
#include "eval/mtp_replay.h"

namespace blockdraft {
namespace {

std::vector<std::vector<int32_t>> replay_all(const MtpHead& head, const EvalPrompts& data, int64_t drafts,
                                             const Progress& progress) {
  std::vector<std::vector<int32_t>> accepted(data.prompts.size());
  for (int64_t i = 0; i < std::ssize(accepted); ++i) {
    progress("Replaying the MTP head", i, std::ssize(accepted));
    if (!has_rounds(data.replies[i])) continue;
    const Tokens prompt = data.prompts[i].tokens;
    const Row row = prompt_with_reply(prompt, data.replies[i].tokens);
    accepted[i] = accepted_by_mtp(head, row.tokens, std::ssize(prompt), drafts);
  }
  return accepted;
}

}  // namespace

MtpBaseline::MtpBaseline(const Target& target, const Path& folder, const EvalPrompts& data, int64_t most_drafts,
                         const Progress& progress)
    : data_(data) {
  try {
    if (const auto head = MtpHead::load(folder, target)) accepted_ = replay_all(*head, data, most_drafts, progress);
  } catch (const UserError& error) {
    why_missing_ = error.what();
  } catch (const c10::OutOfMemoryError&) {
    why_missing_ = "It does not fit in the device's memory beside the target and the drafters.";
  }
}

Json MtpBaseline::describe(std::span<const Drafter> sizes, const Rounds& chain) const {
  if (accepted_.empty()) return {{"mtp", nullptr}, {"gain_over_mtp", nullptr}, {"mtp_missing", why_missing_}};
  const int64_t drafts = sizes.front().config().drafts();
  Json summary = summarise_rounds(rounds(drafts), drafts);
  std::set<int64_t> counts;
  for (const Drafter& size : sizes) counts.insert(size.config().drafts());
  for (const int64_t count : counts) {
    summary["by_drafts"].emplace_back(summarise_rounds(rounds(count), count))["drafts"] = count;
  }
  return {{"mtp", summary}, {"gain_over_mtp", compare_rounds(chain, rounds(drafts))}, {"mtp_missing", nullptr}};
}

Rounds MtpBaseline::rounds(int64_t drafts) const {
  Rounds all = data_.blank_rounds();
  for (size_t i = 0; i < all.size(); ++i) {
    all[i].rounds = replay_rounds(0, std::ssize(data_.replies[i].tokens),
                                  [&](int64_t anchor) { return std::min<int64_t>(accepted_[i][anchor], drafts); });
  }
  return all;
}

}  // namespace blockdraft
