// What may be wrong with a run that can go ahead all the same.
#pragma once

#include "eval/held_out.h"
#include "train/config/run_config.h"
#include "train/pipeline/evaluation.h"

namespace blockdraft {

using Warnings = std::vector<std::string>;

/// The prompts that were given to evaluate on, in place of held-out rows.
struct GivenPrompts {
  int64_t count = 0;
  int64_t trained_on = 0;  // that begin one of the first training rows too

  GivenPrompts(const TokenLists& prompts, const TokenRows& training);
};

Warnings data_warnings(int64_t max_length, const Dataset& data, const GivenPrompts& given,
                       const HeldOutPrompts& prompts, const EvalSet& held_out);
/// `agreement` is the share of the data's reply tokens that the target finds likeliest, and `temperature` is that at
/// which it writes the missing replies.
Warnings agreement_warnings(const RunConfig& config, double agreement, double temperature);
Warnings disk_warnings(const RunConfig& config, int64_t drafter_workers, const Path& folder);
Warnings evaluation_warnings(const EvalResult& result, const GivenPrompts& given);
/// Of the acceptance lengths on the held-out replies at the end of a run.
Warnings lookup_warnings(double drafter, double lookup);

/// The share of the replies that end in a loop.
double looping_share(const EvalSet& replies);

}  // namespace blockdraft
