#include "data/row_trees.h"

#include <algorithm>
#include <ranges>

#include "base/arithmetic.h"
#include "base/tokens.h"

namespace blockdraft {
namespace {

/// Up to its last trained token, or nothing if it has no anchor.
Row trained_part(Row row) {
  const auto end =
      row.has_anchor() ? std::find(row.trained.rbegin(), row.trained.rend(), 1).base() : row.trained.begin();
  row.trained.erase(end, row.trained.end());
  row.tokens.resize(row.trained.size());
  return row;
}

/// How many of the first tokens no block sees. All turns share them.
int64_t unseen_length(const std::vector<Row>& turns, int64_t reach) {
  if (reach == 0) return 0;
  int64_t unseen = INT64_MAX;
  for (const Row& turn : turns) {
    const int64_t first_trained = std::ranges::find(turn.trained, 1) - turn.trained.begin();
    unseen = std::min({unseen, first_trained - reach, common_prefix(turn.tokens, turns.back().tokens)});
  }
  return std::max<int64_t>(unseen, 0);
}

PackedRows without_start(const Row& row, int64_t count) {
  PackedRows packed;
  packed.append({{row.tokens.begin() + count, row.tokens.end()}, {row.trained.begin() + count, row.trained.end()}});
  return packed;
}

/// The turns share the anchors in proportion to their candidates.
void draw_anchors(MicroBatch& batch, const TreeSettings& settings, Random random) {
  int64_t candidates = std::ssize(batch.rows.candidates);
  for (const Branch& branch : batch.branches) candidates += std::ssize(branch.row.candidates);
  int64_t anchors = ceil_div(std::min(candidates, batch.seen_tokens()), settings.batch_tokens) * settings.anchors;
  for (Branch& branch : batch.branches) {
    const int64_t own = anchors * std::ssize(branch.row.candidates) / candidates;
    branch.anchors = sample_anchors(branch.row, own, Random(random.bits(), Purpose::kAnchors));
    anchors -= own;
    candidates -= std::ssize(branch.row.candidates);
  }
  batch.anchors = sample_anchors(batch.rows, anchors, random);
}

}  // namespace

SharedPrefixes::SharedPrefixes(const TokenRows& rows, int64_t batch_tokens) {
  const int64_t least = least_shared_tokens(batch_tokens);
  Row before;
  for (int64_t index = 1, last_read = -1; index < rows.size(); ++index) {
    if (!rows.continues_conversation(index)) continue;
    const auto [shorter, longer] = std::ranges::minmax({rows.length(index - 1), rows.length(index)});
    if (shorter < least) continue;
    if (std::exchange(last_read, index) != index - 1) before = trained_part(rows.read(index - 1));
    Row row = trained_part(rows.read(index));
    if (const int64_t shared = common_prefix(before.tokens, row.tokens); shared >= least) {
      links_.push_back({index, shared, std::ssize(row.tokens), std::ssize(before.tokens), longer});
    }
    before = std::move(row);
  }
}

std::vector<RowTree> SharedPrefixes::trees(int64_t most_tokens) const {
  std::vector<RowTree> trees;
  int64_t last_shared = 0;
  for (const Link& link : links_) {
    const bool goes_on = !trees.empty() && trees.back().last == link.row - 1;
    RowTree tree = goes_on ? trees.back() : RowTree{.first = link.row - 1, .tokens = link.length_before};
    tree.last = link.row;
    tree.tokens += link.length - link.shared;
    tree.shared_tokens += link.shared;
    if (std::max(tree.tokens, link.longer) > most_tokens || (goes_on && link.shared < last_shared)) continue;
    (goes_on ? trees.back() : trees.emplace_back()) = tree;
    last_shared = link.shared;
  }
  return trees;
}

int64_t MicroBatch::seen_tokens() const {
  int64_t count = std::ssize(rows.tokens);
  for (const Branch& branch : branches) count += std::ssize(branch.own_tokens());
  return count;
}

MicroBatch tree_batch(std::vector<Row> turns, const TreeSettings& settings, Random random) {
  std::ranges::transform(turns, turns.begin(), trained_part);
  if (turns.empty() || turns.back().tokens.empty()) return {};
  const Row& trunk = turns.back();
  const int64_t unseen = unseen_length(turns, settings.reach);
  MicroBatch batch{.rows = without_start(trunk, unseen),
                   .unseen = {trunk.tokens.begin(), trunk.tokens.begin() + unseen}};
  int64_t fork = std::ssize(trunk.tokens);
  for (const Row& turn : turns | std::views::reverse | std::views::drop(1)) {
    fork = std::min(fork, common_prefix(turn.tokens, trunk.tokens));
    batch.branches.push_back({.row = without_start(turn, unseen), .fork = fork - unseen, .place = batch.seen_tokens()});
  }
  draw_anchors(batch, settings, random);
  return batch;
}

}  // namespace blockdraft
