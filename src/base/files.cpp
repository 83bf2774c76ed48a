#include "base/files.h"

#include <array>
#include <cerrno>
#include <fcntl.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <system_error>
#include <unistd.h>

#include "base/error.h"

namespace blockdraft {
namespace {

[[noreturn]] void fail(const char* action, const Path& path) {
  const std::string reason = std::generic_category().message(errno);
  refuse("Cannot ", action, " ", path.string(), ": ", reason, ".");
}

void write_and_sync(const Path& path, std::span<const Bytes> parts) {
  const File file(path, O_WRONLY | O_CREAT | O_TRUNC);
  for (Bytes rest : parts) {
    while (!rest.empty()) {
      const ssize_t written = write(file.descriptor(), rest.data(), rest.size());
      if (written < 0 && errno != EINTR) fail("write", path);
      if (written > 0) rest = rest.subspan(written);
    }
  }
  if (fsync(file.descriptor()) != 0) fail("write", path);
}

}  // namespace

File::File(const Path& path, int flags) : descriptor_(open(path.c_str(), flags | O_CLOEXEC, 0666)) {
  if (descriptor_ < 0) fail("open", path);
}

File::~File() { close(descriptor_); }

bool File::try_lock() const { return flock(descriptor_, LOCK_EX | LOCK_NB) == 0; }

MappedFile::MappedFile(const Path& path) {
  const File file(path, O_RDONLY);
  require(std::filesystem::is_regular_file(path), path.string(), " is not a file.");
  const size_t size = std::filesystem::file_size(path);
  if (size == 0) return;
  const void* address = mmap(nullptr, size, PROT_READ, MAP_PRIVATE, file.descriptor(), 0);
  if (address == MAP_FAILED) fail("map", path);
  bytes_ = {static_cast<const std::byte*>(address), size};
}

MappedFile::~MappedFile() {
  if (!bytes_.empty()) munmap(const_cast<std::byte*>(bytes_.data()), bytes_.size());
}

void write_atomically(const Path& path, std::span<const Bytes> parts) {
  const Path partial = concat(path.string(), ".", gettid(), kPartialSuffix);
  try {
    write_and_sync(partial, parts);
    if (rename(partial.c_str(), path.c_str()) != 0) fail("replace", path);
  } catch (...) {
    unlink(partial.c_str());
    throw;
  }
  const File folder(std::filesystem::absolute(path).parent_path(), O_RDONLY | O_DIRECTORY);
  fsync(folder.descriptor());  // makes the rename durable, where the file system can
}

void write_atomically(const Path& path, std::string_view text) {
  write_atomically(path, std::array{std::as_bytes(std::span(text))});
}

}  // namespace blockdraft
