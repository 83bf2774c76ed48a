// A file that is read in place for a long time, and gives only the bytes that it had when it was opened.
#pragma once

#include <cstdint>
#include <mutex>
#include <optional>

#include "base/files.h"

namespace blockdraft {

/// Nothing is mapped, so no change to the file can raise SIGBUS. It stays open, so removing or replacing it is
/// harmless. Any thread may call any method.
class WatchedFile {
 public:
  /// Every write to a file changes it.
  struct Stamp {
    int64_t size = 0;
    int64_t modified = 0;  // in nanoseconds
    bool operator==(const Stamp&) const = default;
  };

  explicit WatchedFile(Path path);

  const Path& path() const { return path_; }
  /// The latest under which the content was known to be as at first.
  Stamp stamp() const;

  /// A file with another stamp is refused, unless its checksum is known and shows that it was only touched.
  void read(int64_t position, std::span<std::byte> out) const;
  /// Starts to bring those bytes in from disk.
  void prefetch(int64_t position, int64_t size) const;

  /// Reads the next block for the checksum, and returns its size: 0 once `checksum` has a value.
  int64_t hash_block();
  std::optional<uint64_t> checksum() const;
  /// Takes the checksum that the file had earlier, under the same stamp.
  void assume(uint64_t checksum);

 private:
  Stamp current_stamp() const;
  bool fill(int64_t position, std::span<std::byte> out) const;
  void accept_if_only_touched() const;

  Path path_;
  File file_;
  mutable std::mutex mutex_;  // for `stamp_` and `checksum_`
  mutable Stamp stamp_;
  std::optional<uint64_t> checksum_;
  std::mutex hashing_;  // for the two below
  int64_t hashed_bytes_ = 0;
  uint64_t partial_checksum_ = 0;
};

}  // namespace blockdraft
