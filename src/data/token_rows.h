// Rows of token ids with their loss masks, read in place from a file or from memory that someone else holds.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

namespace blockdraft {

class WatchedFile;

/// A view of an array of integers of 1, 2, 4 or 8 bytes.
struct Integers {
  const void* data = nullptr;
  int64_t size = 0;
  int width = 0;  // in bytes
  bool is_signed = false;
  const WatchedFile* file = nullptr;  // in place of `data`, for a chunk's ids and mask
  int64_t position = 0;               // in that file, in bytes

  template <class T>
  static Integers of(const std::vector<T>& values) {
    return {values.data(), std::ssize(values), sizeof(T), std::is_signed_v<T>};
  }

  /// Only for those in memory.
  int64_t operator[](int64_t index) const;
};

/// Rows in Arrow's form: row i is values[offsets[i]] up to values[offsets[i + 1]].
struct RowChunk {
  std::string name;       // of its file, for messages
  int64_t first_row = 0;  // within that file
  Integers ids;
  Integers id_offsets;
  Integers mask;
  Integers mask_offsets;
  Integers conversations;             // optional: rows of one conversation have the same value
  std::shared_ptr<const void> owner;  // keeps the arrays alive
};

struct Row {
  std::vector<int32_t> tokens;
  std::vector<uint8_t> trained;  // 1 where the target generated the token
  std::string origin;            // its file and number, for messages; set only by `Dataset::sample`

  /// An anchor and the token after it must both be trained.
  bool can_anchor(int64_t index) const {
    return index + 1 < std::ssize(tokens) && trained[index] && trained[index + 1];
  }
  bool has_anchor() const;
  /// The tokens before the first trained one. If the row is trained from its start, its first few tokens instead.
  std::span<const int32_t> prompt() const;
};

class TokenRows {
 public:
  TokenRows() = default;
  TokenRows(std::vector<RowChunk> chunks, int64_t vocabulary);
  static TokenRows copy_of(const std::vector<Row>& rows, int64_t vocabulary, const std::string& name = "the data");

  int64_t size() const { return chunk_starts_.back(); }
  /// Reads only offsets.
  int64_t length(int64_t index) const;
  int64_t longest() const;
  /// At most `limit` tokens of a row. Ids outside the vocabulary are refused here.
  Row read(int64_t index, int64_t limit = INT64_MAX) const;
  /// Starts to bring a row in from disk, so that the reads of many rows can overlap.
  void prefetch(int64_t index, int64_t limit = INT64_MAX) const;
  /// Equal for the rows of one conversation, and for rows with one prompt.
  uint64_t conversation(int64_t index) const;
  /// Whether a `conversation` column puts the row in that of the row before it. Reads no token.
  bool continues_conversation(int64_t index) const;
  /// The row's file and number.
  std::string describe(int64_t index) const;

  /// A hash of every row's length and of a sample of whole rows, which is all of them in small data.
  uint64_t fingerprint() const;

 private:
  std::pair<const RowChunk&, int64_t> locate(int64_t index) const;

  std::vector<RowChunk> chunks_;
  std::vector<int64_t> chunk_starts_{0};
  int64_t vocabulary_ = 0;
};

uint64_t hash_tokens(std::span<const int32_t> tokens);

}  // namespace blockdraft
