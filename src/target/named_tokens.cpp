#include "target/named_tokens.h"

namespace blockdraft {

void collect_tokens(const Config& source, TargetInfo& target) {
  const auto add = [](std::vector<int32_t>& ids, int32_t id) {
    if (std::ranges::count(ids, id) == 0) ids.push_back(id);
  };
  for (const auto& item : source.values().items()) {
    if (!item.key().ends_with("_token_id")) continue;
    for (const Json& id : item.value()) {  // a lone number iterates as itself
      require(id.is_number_integer(), source.origin(), ": \"", item.key(), "\" must hold token ids.");
      if (id < 0 || id >= target.vocabulary) continue;
      add(target.named_tokens, id);
      if (item.key() == "eos_token_id") add(target.stop_tokens, id);
    }
  }
}

}  // namespace blockdraft
