#include "eval/block_sizes.h"

#include <set>

#include "drafter/io/layout.h"

namespace blockdraft {
namespace {

bool can_run(const DrafterConfig& config, const Target& target) {
  try {
    config.check_against(target.config(), "The drafter");
    return true;
  } catch (const UserError&) {
    return false;
  }
}

}  // namespace

std::vector<Drafter> load_at_block_sizes(const Path& folder, const Target& target, int64_t also_drafts) {
  const DrafterConfig trained = read_drafter_config(folder, target.config());
  const Buckets weights = allocate_buckets(trained, target.backend()->tensor_options());
  const Vocabulary vocabulary = read_drafter_weights(folder, trained, weights).applied_to(target.vocabulary());

  std::set<int64_t> counts{also_drafts};
  for (int64_t drafts = 1; drafts < trained.drafts(); drafts = 2 * drafts + 1) counts.insert(drafts);
  counts.erase(trained.drafts());

  std::vector<Drafter> drafters{{trained, target.backend(), vocabulary, weights}};
  for (const int64_t drafts : counts) {
    DrafterConfig config = trained;
    config.block_size += drafts - trained.drafts();
    if (can_run(config, target)) drafters.emplace_back(config, target.backend(), vocabulary, weights);
  }
  return drafters;
}

}  // namespace blockdraft
