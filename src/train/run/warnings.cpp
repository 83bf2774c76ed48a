#include "train/run/warnings.h"

#include "base/units.h"
#include "train/plan/estimates.h"

namespace blockdraft {
namespace {

constexpr double kLeastAgreement = 0.85;
constexpr double kMostLooping = 0.1;
constexpr int64_t kRowsSearched = 20000;

}  // namespace

GivenPrompts::GivenPrompts(const TokenLists& prompts, const TokenRows& training) : count(std::ssize(prompts)) {
  if (prompts.empty()) return;
  const int64_t longest = std::ssize(std::ranges::max(prompts, {}, std::ranges::size));
  std::unordered_set<uint64_t> trained;
  for (int64_t row = 0; row < std::min(training.size(), kRowsSearched); ++row) {
    trained.insert(hash_tokens(training.read(row, longest + 1).prompt()));
  }
  trained_on =
      std::ranges::count_if(prompts, [&](const auto& prompt) { return trained.contains(hash_tokens(prompt)); });
}

Warnings data_warnings(int64_t max_length, const Dataset& data, const GivenPrompts& given,
                       const HeldOutPrompts& prompts, const EvalSet& held_out) {
  Warnings warnings;
  const auto warn_if = [&](bool applies, const auto&... parts) {
    if (applies) warnings.push_back(blockdraft::concat(parts...));
  };
  const Dataset::Counts& counts = data.counts();
  warn_if(given.count > prompts.size(), given.count - prompts.size(),
          " prompts of --eval-data are left out, as they are longer than the training rows, or too many of them are "
          "longer than --batch-tokens.");
  warn_if(given.trained_on > 0, given.trained_on, " of the ", given.count,
          " prompts of --eval-data are in the training data too, which flatters the drafter.");
  warn_if(counts.cut_rows > 0, counts.cut_rows, " of ", counts.rows, " rows are cut to ", counts.longest_row, " tokens",
          counts.longest_row < max_length ? ", which is all that fits in memory, or all that the run began with."
                                          : " (--max-length).");
  warn_if(counts.untrainable_rows > 0, counts.untrainable_rows,
          " rows are left out, as they have no two trained tokens in a row within --max-length.");
  warn_if(counts.exercises == kMostExercises, "An epoch has at most ", kMostExercises,
          " copying exercises, which on this much data is less than --copy-share.");
  warn_if(held_out.size() == 0,
          "No prompt is held out, so acceptance length is measured on training rows and will flatter the drafter. Use "
          "--eval-data, or a larger --held-out.");
  warn_if(looping_share(held_out) > kMostLooping, percent(looping_share(held_out)),
          " of the held-out replies end in a loop, which flatters any drafter.");
  return warnings;
}

Warnings agreement_warnings(const RunConfig& config, double agreement, double temperature) {
  if (agreement >= kLeastAgreement) return {};
  const std::string finding = concat("The target agrees with only ", percent(agreement), " of the replies' tokens");
  const char* labels = config.loss.target_labels ? "" : " `--labels target` teaches it the target's likeliest tokens.";
  if (temperature > 0) {
    return {concat(finding, ", as is usual for replies that it samples at --temperature ", temperature,
                   ". The drafter may accept less under greedy decoding than it could.", labels,
                   " If the data came with replies, --no-keep-replies has the target write those too.")};
  }
  return {concat(finding,
                 ". If they came with the data, then either the target sampled them or someone else wrote them. The "
                 "drafter will accept less than it could: use --no-keep-replies, or `blockdraft regenerate`.",
                 labels)};
}

Warnings disk_warnings(const RunConfig& config, int64_t drafter_workers, const Path& folder) {
  const int64_t needed = estimate_disk_bytes(config, drafter_workers);
  const auto available = static_cast<int64_t>(std::filesystem::space(folder).available);
  if (available >= needed) return {};
  return {concat("The run's checkpoints and drafters can take ", gibibytes(needed), ", but the disk has ",
                 gibibytes(available), " free. See --keep-checkpoints.")};
}

Warnings evaluation_warnings(const EvalResult& result, const GivenPrompts& given) {
  const double held_out = result.held_out.acceptance_length();
  const double training = result.training.acceptance_length();
  if (result.held_out.rounds() == 0 || training - 1 <= 1.5 * (held_out - 1) + 0.2) return {};
  return {concat("Acceptance length is ", decimal(training, 2), " on training rows but ", decimal(held_out, 2),
                 " on held-out prompts: ", given.count > 0 ? "either --eval-data is unlike the training data, or " : "",
                 "the drafter is memorising. Use more varied data, or fewer epochs.")};
}

Warnings lookup_warnings(double drafter, double lookup) {
  if (drafter >= lookup) return {};
  return {concat("The drafter's acceptance length of ", decimal(drafter, 2), " is below the ", decimal(lookup, 2),
                 " of n-gram lookup, which needs no drafter. Train on more data, or for longer with --extend. If the "
                 "replies quote their prompts, --copy-share teaches copying.")};
}

double looping_share(const EvalSet& replies) {
  return static_cast<double>(replies.looping()) / static_cast<double>(std::max<int64_t>(replies.replies(), 1));
}

}  // namespace blockdraft
