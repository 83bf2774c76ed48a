// The training data as a sequence of micro-batches. Micro-batch i depends only on the rows, the settings and i, so any
// worker may build it, and a run may resume at it.
#pragma once

#include "data/copy_exercises.h"
#include "data/row_trees.h"
#include "data/split.h"

namespace blockdraft {

struct DatasetSettings {
  int64_t batch_tokens = 0;
  int64_t anchors = 0;
  double held_out_fraction = 0;
  int64_t max_held_out = 0;  // conversations
  uint64_t seed = 0;
  double copy_share = 0;       // of all tokens
  int64_t row_limit = 0;       // in tokens, if above `batch_tokens`. A row longer than that is a micro-batch by itself
  int64_t reach = 0;           // how far back from its anchor a block can see; 0 for the whole row
  std::vector<RowTree> trees;  // each is a micro-batch by itself too
};

/// What earlier training means for the held-out conversations.
struct DataHistory {
  std::optional<Split> split;  // which the run drew from other data, and keeps
  PromptHashes trained;        // by the runs that it starts from, and so never held out
};

/// Large data is never read whole: only a sample is checked at first, and the rest as it is packed.
class Dataset {
 public:
  Dataset(TokenRows rows, const DatasetSettings& settings, const DataHistory& history = {});

  /// Micro-batches in one epoch.
  int64_t size() const { return std::ssize(groups_); }
  /// Rows are grouped once, and every epoch shuffles the groups. This is the group that micro-batch `index` holds.
  int64_t group_of(int64_t index) const;
  PackedRows pack_group(int64_t group) const;
  /// Whether micro-batch `index` is a tree, or one row of more than `batch_tokens`.
  bool is_long(int64_t index) const;
  /// Its anchors are drawn afresh in every epoch.
  MicroBatch micro_batch(int64_t index) const;
  /// The hashes of the user's prompts in that micro-batch, and of their conversations, which outlast a change of
  /// template.
  std::vector<uint64_t> prompts_of(int64_t index) const;
  /// The numbers of the copying exercises in the first micro-batches.
  std::vector<int64_t> exercises_in_first(int64_t micro_batches) const;
  /// Their texts, by number. Zeros stand in for a text that is not given, so that its micro-batch has the right shape.
  void set_exercises(std::vector<std::vector<int32_t>> texts) { exercises_ = std::move(texts); }
  /// The file and number of one of its rows.
  std::string describe(int64_t index, int64_t row) const;

  const Split& split() const { return split_; }
  /// One row of each held-out conversation. No row of those conversations is trained on.
  const std::vector<Row>& held_out() const { return split_.rows(); }
  /// Up to `count` training rows, of distinct conversations.
  std::vector<Row> sample(int64_t count) const;

  /// Rows and tokens are the user's, and leave out the copying exercises.
  struct Counts {
    int64_t rows = 0;
    int64_t tokens = 0;
    int64_t cut_rows = 0;          // longer than the limit, and so truncated
    int64_t untrainable_rows = 0;  // found at the start to have no anchor within the limit, and left out
    int64_t shared_tokens = 0;     // among `tokens`, those that an earlier row of their tree has too
    int64_t exercises = 0;
    int64_t most_rows_in_a_batch = 0;
    int64_t longest_row = 0;  // in tokens, as trained
  };
  const Counts& counts() const { return counts_; }
  uint64_t fingerprint() const { return rows_.fingerprint(); }

 private:
  std::vector<int64_t> usable_rows() const;
  void draw_split(std::vector<int64_t>& rows, const PromptHashes& trained);
  void keep_split(std::vector<int64_t>& rows, const Split& split);
  bool is_held_out(int64_t row) const;
  std::vector<int64_t> items_of(int64_t group) const;
  void add_exercises(std::vector<int64_t>& items, std::vector<int64_t>& lengths);
  Row exercise(int64_t number) const;
  const RowTree* tree_of(int64_t row) const;

  TokenRows rows_;
  DatasetSettings settings_;
  std::vector<std::vector<int64_t>> groups_;  // of items: a row's index, a tree's last, or -1 - n for exercise n
  std::vector<std::vector<int32_t>> exercises_;
  std::unordered_set<int64_t> long_items_;
  Split split_;
  bool split_is_of_other_data_ = false;
  Counts counts_;
};

}  // namespace blockdraft
