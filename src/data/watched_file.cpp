#include "data/watched_file.h"

#include <algorithm>
#include <cerrno>
#include <fcntl.h>
#include <sys/stat.h>
#include <system_error>
#include <unistd.h>
#include <vector>

#include "base/checksum.h"
#include "base/error.h"

namespace blockdraft {
namespace {

constexpr int64_t kBlockBytes = int64_t{4} << 20;  // stored checksums depend on it
constexpr int64_t kNanosecondsInASecond = 1'000'000'000;

std::vector<std::byte> block_at(int64_t position, int64_t file_size) {
  return std::vector<std::byte>(std::min(kBlockBytes, file_size - position));
}

[[noreturn]] void fail_to_read(const Path& path) {
  const std::string reason = std::generic_category().message(errno);
  refuse("Cannot read ", path.string(), ": ", reason, ". Run the same command to resume.");
}

}  // namespace

WatchedFile::WatchedFile(Path path) : path_(std::move(path)), file_(path_, O_RDONLY), stamp_(current_stamp()) {
  posix_fadvise(file_.descriptor(), 0, 0, POSIX_FADV_RANDOM);  // read-ahead would multiply what comes from the disk
}

WatchedFile::Stamp WatchedFile::stamp() const {
  const std::scoped_lock lock(mutex_);
  return stamp_;
}

WatchedFile::Stamp WatchedFile::current_stamp() const {
  struct stat status{};
  if (fstat(file_.descriptor(), &status) != 0) fail_to_read(path_);
  return {status.st_size, status.st_mtim.tv_sec * kNanosecondsInASecond + status.st_mtim.tv_nsec};
}

/// Returns false if the file ends too soon.
bool WatchedFile::fill(int64_t position, std::span<std::byte> out) const {
  while (!out.empty()) {
    const ssize_t count = pread(file_.descriptor(), out.data(), out.size(), position);
    if (count == 0) return false;
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) fail_to_read(path_);
    out = out.subspan(count);
    position += count;
  }
  return true;
}

/// A write changes the stamp before it changes any byte, so the stamp is looked at after the bytes.
void WatchedFile::read(int64_t position, std::span<std::byte> out) const {
  while (true) {
    const Stamp before = stamp();
    const bool is_whole = fill(position, out);
    if (current_stamp() == before) {
      require(is_whole, path_.string(), " is damaged: some of its rows lie past its end.");
      return;
    }
    accept_if_only_touched();
  }
}

/// Other readers wait meanwhile. If the file changes again, their next read brings them back here.
void WatchedFile::accept_if_only_touched() const {
  const std::scoped_lock lock(mutex_);
  const Stamp now = current_stamp();
  if (now == stamp_) return;
  const auto require_unchanged = [&](bool is_unchanged, const char* change) {
    require(is_unchanged, path_.string(), " was ", change,
            " while it was being read. None of the new bytes were used. ",
            "Once the file is as it was, run the same command to resume.");
  };
  require_unchanged(now.size == stamp_.size, now.size < stamp_.size ? "cut off" : "added to");
  require_unchanged(checksum_.has_value(), "edited or touched");
  uint64_t found = 0;
  for (int64_t position = 0; position < now.size; position += kBlockBytes) {
    std::vector<std::byte> block = block_at(position, now.size);
    require_unchanged(fill(position, block), "cut off");
    found = blockdraft::checksum(block, found);
  }
  require_unchanged(found == checksum_, "edited");
  stamp_ = now;
}

void WatchedFile::prefetch(int64_t position, int64_t size) const {
  if (size > 0) posix_fadvise(file_.descriptor(), position, size, POSIX_FADV_WILLNEED);  // 0 would mean all the rest
}

int64_t WatchedFile::hash_block() {
  const std::scoped_lock lock(hashing_);
  if (checksum()) return 0;
  const int64_t size = stamp().size;
  std::vector<std::byte> block = block_at(hashed_bytes_, size);
  read(hashed_bytes_, block);
  partial_checksum_ = blockdraft::checksum(block, partial_checksum_);
  hashed_bytes_ += std::ssize(block);
  if (hashed_bytes_ == size) assume(partial_checksum_);
  return std::ssize(block);
}

std::optional<uint64_t> WatchedFile::checksum() const {
  const std::scoped_lock lock(mutex_);
  return checksum_;
}

void WatchedFile::assume(uint64_t checksum) {
  const std::scoped_lock lock(mutex_);
  checksum_ = checksum;
}

}  // namespace blockdraft
