#include "data/split.h"

#include <set>

namespace blockdraft {

Split Split::from_json(const Config& recorded) {
  Split split;
  for (auto& prompt : recorded.get<std::vector<std::vector<int32_t>>>("prompts")) {
    split.prompts_.insert(hash_tokens(prompt));
    const std::vector<uint8_t> untrained(prompt.size());
    split.rows_.push_back({std::move(prompt), untrained});
  }
  for (const int64_t conversation : recorded.get<std::vector<int64_t>>("conversations")) {
    split.conversations_.insert(static_cast<uint64_t>(conversation));
  }
  return split;
}

Json Split::to_json() const {
  Json prompts = Json::array();
  for (const Row& row : rows_) prompts.push_back(std::vector(row.prompt().begin(), row.prompt().end()));
  return {{"prompts", prompts}, {"conversations", std::set<int64_t>(conversations_.begin(), conversations_.end())}};
}

void Split::hold_out(uint64_t conversation, Row row) {
  conversations_.insert(conversation);
  prompts_.insert(hash_tokens(row.prompt()));
  rows_.push_back(std::move(row));
}

}  // namespace blockdraft
