#include "data/dataset.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>

#include "base/arithmetic.h"
#include "base/error.h"

namespace blockdraft {
namespace {

constexpr int64_t kTokensCheckedAtStart = int64_t{1} << 22;
constexpr int64_t kRowsSearchedPerHeldOut = 64;
constexpr int64_t kRowsSearchedWithHistory = int64_t{1} << 16;
constexpr int64_t kRowsReadAhead = 64;

/// Element `index` of a random permutation of [0, size), in constant memory: a Feistel network over the next power of
/// four, applied until it lands in range.
int64_t permuted(int64_t index, int64_t size, uint64_t key) {
  const auto half_bits = (static_cast<unsigned>(std::bit_width(static_cast<uint64_t>(size))) + 1) / 2;
  const uint64_t half_mask = (uint64_t{1} << half_bits) - 1;
  auto value = static_cast<uint64_t>(index);
  do {
    for (uint64_t round = 0; round < 6; ++round) {
      const uint64_t low = value & half_mask;
      value = (low << half_bits) | (((value >> half_bits) ^ mix(mix(key, round), low)) & half_mask);
    }
  } while (value >= static_cast<uint64_t>(size));
  return static_cast<int64_t>(value);
}

}  // namespace

Dataset::Dataset(TokenRows rows, const DatasetSettings& settings, const DataHistory& history)
    : rows_(std::move(rows)), settings_(settings) {
  settings_.row_limit = std::max(settings_.row_limit, settings_.batch_tokens);
  std::vector<int64_t> training = usable_rows();
  counts_.untrainable_rows = rows_.size() - std::ssize(training);
  if (history.split) {
    keep_split(training, *history.split);
  } else {
    draw_split(training, history.trained);
  }

  counts_.rows = std::ssize(training);
  std::vector<int64_t> items;
  std::vector<int64_t> lengths;
  for (const int64_t row : training) {
    const int64_t length = std::min(rows_.length(row), settings_.row_limit);
    counts_.cut_rows += length < rows_.length(row) ? 1 : 0;
    counts_.tokens += length;
    counts_.longest_row = std::max(counts_.longest_row, length);
    const RowTree* tree = tree_of(row);
    if (tree != nullptr && tree->last != row) continue;
    if (tree != nullptr) counts_.shared_tokens += tree->shared_tokens;
    const bool is_long = tree != nullptr || length > settings_.batch_tokens;
    if (is_long) long_items_.insert(row);
    items.push_back(row);
    lengths.push_back(is_long ? settings_.batch_tokens : length);
  }
  add_exercises(items, lengths);
  groups_ = group_by_length(lengths, settings_.batch_tokens);
  for (auto& group : groups_) {
    for (int64_t& item : group) item = items[item];
    counts_.most_rows_in_a_batch = std::max(counts_.most_rows_in_a_batch, std::ssize(group));
  }
}

/// The rows' indices, shuffled. The first rows are read, and dropped if they have no anchor; of the rest, only those
/// shorter than two tokens are dropped.
std::vector<int64_t> Dataset::usable_rows() const {
  std::vector<int64_t> usable;
  int64_t checked_tokens = 0;
  for (int64_t row = 0; row < rows_.size(); ++row) {
    const int64_t length = rows_.length(row);
    const bool check = checked_tokens < kTokensCheckedAtStart || usable.empty();
    checked_tokens += length;
    if (check && row + kRowsReadAhead < rows_.size()) rows_.prefetch(row + kRowsReadAhead);
    if (check ? rows_.read(row, settings_.row_limit).has_anchor() : length > 1) usable.push_back(row);
  }
  require(!usable.empty(), "The data has no trainable token: none of its ", rows_.size(),
          " rows has two consecutive tokens with a loss_mask of 1 within its first ", settings_.row_limit, " tokens.");
  Random(settings_.seed, Purpose::kHeldOut).shuffle(usable);
  return usable;
}

/// Holds out the first conversations of the shuffled `rows` whose prompts were not `trained` on. Only the front of
/// `rows` is searched, and their rows are removed from it; any that lie further on are skipped by `items_of`.
void Dataset::draw_split(std::vector<int64_t>& rows, const PromptHashes& trained) {
  const auto share = [&](size_t count) {
    return std::min(static_cast<int64_t>(static_cast<double>(count) * settings_.held_out_fraction + 1e-9),
                    settings_.max_held_out);
  };
  if (share(rows.size()) == 0) return;
  // With this many distinct conversations the held-out fraction reaches its cap, so the search can stop.
  const double enough = static_cast<double>(settings_.max_held_out) / settings_.held_out_fraction;
  std::vector<uint64_t> searched;
  std::unordered_set<uint64_t> distinct;
  while (searched.size() < rows.size() && static_cast<double>(distinct.size()) < enough &&
         static_cast<double>(searched.size()) <
             std::max<double>(enough, settings_.max_held_out * kRowsSearchedPerHeldOut)) {
    if (const size_t ahead = searched.size() + kRowsReadAhead; ahead < rows.size()) rows_.prefetch(rows[ahead]);
    distinct.insert(searched.emplace_back(rows_.conversation(rows[searched.size()])));
  }

  const int64_t wanted = share(distinct.size());
  const auto wants_more = [&] { return std::ssize(held_out()) < wanted; };
  const int64_t reach = std::min(std::ssize(rows), kRowsSearchedWithHistory);  // where most rows were trained on
  for (int64_t i = 0; i < std::ssize(searched) || (wants_more() && i < reach); ++i) {
    const uint64_t conversation = i < std::ssize(searched) ? searched[i] : rows_.conversation(rows[i]);
    if (wants_more() && !split_.holds_out(conversation)) {
      Row row = rows_.read(rows[i], settings_.row_limit);
      const bool is_new = !trained.contains(conversation) && !trained.contains(hash_tokens(row.prompt()));
      if (is_new) split_.hold_out(conversation, std::move(row));
    }
    if (split_.holds_out(conversation)) rows[i] = -1;
  }
  std::erase(rows, -1);
}

/// As there, only the front of `rows` is searched.
void Dataset::keep_split(std::vector<int64_t>& rows, const Split& split) {
  split_ = split;
  split_is_of_other_data_ = true;
  for (int64_t& row : std::span(rows).first(std::min(std::ssize(rows), kRowsSearchedWithHistory))) {
    if (is_held_out(row)) row = -1;
  }
  std::erase(rows, -1);
  require(!rows.empty(), "Every row of the data has a prompt that the run holds out, so there is nothing to train on.");
}

bool Dataset::is_held_out(int64_t row) const {
  if (held_out().empty()) return false;
  return split_.holds_out(rows_.conversation(row)) ||
         (split_is_of_other_data_ && split_.holds_out_prompt_of(rows_.read(row, settings_.row_limit)));
}

const RowTree* Dataset::tree_of(int64_t row) const {
  const auto tree = std::ranges::lower_bound(settings_.trees, row, {}, &RowTree::last);
  return tree != settings_.trees.end() && tree->first <= row ? &*tree : nullptr;
}

/// Those that are trained on, with all rows of a tree.
std::vector<int64_t> Dataset::items_of(int64_t group) const {
  std::vector<int64_t> items = groups_[group];
  if (const RowTree* tree = tree_of(items.front())) {
    items.resize(tree->last + 1 - tree->first);
    std::iota(items.begin(), items.end(), tree->first);
  }
  std::erase_if(items, [&](int64_t item) { return item >= 0 && is_held_out(item); });
  return items;
}

/// Spreads them evenly among the rows, so that every micro-batch gets its share.
void Dataset::add_exercises(std::vector<int64_t>& items, std::vector<int64_t>& lengths) {
  const double share = settings_.copy_share;
  const int64_t length = exercise_tokens(settings_.batch_tokens);
  if (share == 0) return;
  require(length > kOpeningTokens + 1, "--batch-tokens is too small for copying exercises. Give --copy-share 0.");
  const int64_t tokens = std::reduce(lengths.begin(), lengths.end());
  const double wanted =
      static_cast<double>(counts_.tokens - counts_.shared_tokens) * share / (1 - share) / static_cast<double>(length);
  const int64_t count = std::min<int64_t>(std::llround(wanted), kMostExercises);
  const std::vector<int64_t> rows = std::exchange(items, {});
  const std::vector<int64_t> row_lengths = std::exchange(lengths, {});
  for (int64_t i = 0, passed = 0; i < std::ssize(rows); ++i) {
    items.push_back(rows[i]);
    lengths.push_back(row_lengths[i]);
    for (passed += row_lengths[i]; counts_.exercises < count * passed / tokens; ++counts_.exercises) {
      items.push_back(-1 - counts_.exercises);
      lengths.push_back(length);
    }
  }
}

Row Dataset::exercise(int64_t number) const {
  const bool is_given = number < std::ssize(exercises_) && !exercises_[number].empty();
  return exercise_row(is_given ? exercises_[number] : std::vector<int32_t>(exercise_tokens(settings_.batch_tokens)));
}

std::vector<int64_t> Dataset::exercises_in_first(int64_t micro_batches) const {
  std::vector<int64_t> numbers;
  for (int64_t index = 0; counts_.exercises > 0 && index < std::min(micro_batches, size()); ++index) {
    for (const int64_t item : groups_[group_of(index)]) {
      if (item < 0) numbers.push_back(-1 - item);
    }
  }
  return numbers;
}

int64_t Dataset::group_of(int64_t index) const {
  return permuted(index % size(), size(), Random(settings_.seed, Purpose::kRowOrder, {index / size()}).bits());
}

PackedRows Dataset::pack_group(int64_t group) const {
  PackedRows packed;
  for (const int64_t item : items_of(group)) {
    packed.append(item < 0 ? exercise(-1 - item) : rows_.read(item, settings_.row_limit));
  }
  return packed;
}

bool Dataset::is_long(int64_t index) const { return long_items_.contains(groups_[group_of(index)].front()); }

MicroBatch Dataset::micro_batch(int64_t index) const {
  const int64_t group = group_of(index);
  const Random random(settings_.seed, Purpose::kAnchors, {index});
  if (is_long(index)) {
    std::vector<Row> turns;
    for (const int64_t row : items_of(group)) turns.push_back(rows_.read(row, settings_.row_limit));
    return tree_batch(std::move(turns), {settings_.batch_tokens, settings_.anchors, settings_.reach}, random);
  }
  MicroBatch batch{.rows = pack_group(group)};
  batch.anchors = sample_anchors(batch.rows, settings_.anchors, random);
  return batch;
}

std::vector<uint64_t> Dataset::prompts_of(int64_t index) const {
  std::vector<uint64_t> hashes;
  for (const int64_t item : items_of(group_of(index))) {
    if (item < 0) continue;
    hashes.push_back(hash_tokens(rows_.read(item, settings_.row_limit).prompt()));
    if (const uint64_t conversation = rows_.conversation(item); conversation != hashes.back())
      hashes.push_back(conversation);
  }
  return hashes;
}

std::string Dataset::describe(int64_t index, int64_t row) const {
  const int64_t item = items_of(group_of(index)).at(row);
  return item < 0 ? concat("Copying exercise ", -item) : rows_.describe(item);
}

std::vector<Row> Dataset::sample(int64_t count) const {
  std::vector<Row> sampled;
  std::unordered_set<uint64_t> seen;
  int64_t searched = 0;
  for (const auto& group : groups_) {
    for (const int64_t row : group) {
      if (row < 0) continue;
      if (std::ssize(sampled) == count || ++searched > count * kRowsSearchedPerHeldOut) return sampled;
      if (is_held_out(row) || !seen.insert(rows_.conversation(row)).second) continue;
      Row read = rows_.read(row, settings_.row_limit);
      read.origin = rows_.describe(row);
      if (read.has_anchor()) sampled.push_back(std::move(read));
    }
  }
  return sampled;
}

}  // namespace blockdraft
