#include "data/packing.h"

#include <algorithm>
#include <map>

namespace blockdraft {
namespace {

constexpr size_t kOpenGroups = 256;  // beyond this many, the fullest is closed

}  // namespace

void PackedRows::append(const Row& row) {
  for (int32_t index = 0; index < std::ssize(row.tokens); ++index) {
    if (row.can_anchor(index)) candidates.push_back(bounds.back() + index);
  }
  tokens.insert(tokens.end(), row.tokens.begin(), row.tokens.end());
  trained.insert(trained.end(), row.trained.begin(), row.trained.end());
  bounds.push_back(static_cast<int32_t>(tokens.size()));
}

int64_t PackedRows::row_of(int32_t index) const { return std::ranges::upper_bound(bounds, index) - bounds.begin() - 1; }

std::vector<std::vector<int64_t>> group_by_length(const std::vector<int64_t>& lengths, int64_t capacity) {
  std::vector<std::vector<int64_t>> groups;
  std::multimap<int64_t, size_t> open;  // free capacity -> group
  for (int64_t item = 0; item < std::ssize(lengths); ++item) {
    auto fullest = open.lower_bound(lengths[item]);
    if (fullest == open.end()) {
      if (open.size() == kOpenGroups) open.erase(open.begin());
      fullest = open.emplace(capacity, groups.size());
      groups.emplace_back();
    }
    auto group = open.extract(fullest);
    groups[group.mapped()].push_back(item);
    group.key() -= lengths[item];
    open.insert(std::move(group));
  }
  return groups;
}

std::vector<int32_t> sample_anchors(const PackedRows& rows, int64_t count, Random random) {
  std::vector<int32_t> anchors = rows.candidates;
  random.sample_to_front(anchors, count);
  anchors.resize(std::min(count, std::ssize(anchors)));
  std::ranges::sort(anchors);
  return anchors;
}

}  // namespace blockdraft
