// Rows that share a prefix. A template that rewrites earlier turns, as Qwen's drops their reasoning, gives each turn of
// a chat a row of its own. Such rows form a tree: the last is its trunk, and each earlier one branches off it.
#pragma once

#include "data/packing.h"

namespace blockdraft {

/// A row that shares fewer tokens than this with the one before is cheaper to pack whole than to run by itself.
constexpr int64_t least_shared_tokens(int64_t batch_tokens) { return (batch_tokens + 3) / 4; }

/// Neighbouring rows of one conversation, each of which shares at least as much with the next as with the one before.
struct RowTree {
  int64_t first = 0;
  int64_t last = 0;
  int64_t tokens = 0;         // with each shared one counted once
  int64_t shared_tokens = 0;  // that the rows hold besides
};

class SharedPrefixes {
 public:
  SharedPrefixes() = default;
  /// Reads only the neighbours that a `conversation` column puts in one conversation.
  SharedPrefixes(const TokenRows& rows, int64_t batch_tokens);

  /// Of two rows or more, and at most `most_tokens`, which no row of theirs exceeds either.
  std::vector<RowTree> trees(int64_t most_tokens) const;

 private:
  /// Between a row and the one before it. Lengths end with the last trained token, and `longer` is the stored one.
  struct Link {
    int64_t row;
    int64_t shared;
    int64_t length;
    int64_t length_before;
    int64_t longer;
  };

  std::vector<Link> links_;
};

/// An earlier turn. Up to `fork` its tokens are the trunk's.
struct Branch {
  PackedRows row;
  std::vector<int32_t> anchors;
  int64_t fork = 0;
  int64_t place = 0;  // of its own tokens among the micro-batch's features

  std::span<const int32_t> own_tokens() const { return std::span(row.tokens).subspan(fork); }
};

struct MicroBatch {
  PackedRows rows;
  std::vector<int32_t> anchors;
  std::vector<int32_t> unseen;   // the start of a long row, which the target runs and no block can see
  std::vector<Branch> branches;  // of a tree, whose trunk is `rows`: the latest first, and each without `unseen`

  /// Those that have features: the rows', and then each branch's own.
  int64_t seen_tokens() const;
};

struct TreeSettings {
  int64_t batch_tokens = 0;
  int64_t anchors = 0;  // for each `batch_tokens` that are trained
  int64_t reach = 0;    // how far back from its anchor a block can see; 0 for the whole row
};

/// `turns` are the rows of a tree, or one long row. Each is cut after its last trained token.
MicroBatch tree_batch(std::vector<Row> turns, const TreeSettings& settings, Random random);

}  // namespace blockdraft
