// Files that are mapped, locked, or replaced all at once.
#pragma once

#include <cstddef>
#include <filesystem>
#include <span>
#include <string_view>

namespace blockdraft {

using Path = std::filesystem::path;
using Bytes = std::span<const std::byte>;

/// An open file descriptor. Failing to open one is a UserError that names the file.
class File {
 public:
  File(const Path& path, int flags);
  File(const File&) = delete;
  File& operator=(const File&) = delete;
  ~File();

  int descriptor() const { return descriptor_; }

  /// Takes an exclusive lock that lasts until the file is closed or the process dies.
  bool try_lock() const;

 private:
  int descriptor_;
};

class MappedFile {
 public:
  explicit MappedFile(const Path& path);
  MappedFile(const MappedFile&) = delete;
  MappedFile& operator=(const MappedFile&) = delete;
  ~MappedFile();

  Bytes bytes() const { return bytes_; }
  std::string_view text() const { return {reinterpret_cast<const char*>(bytes_.data()), bytes_.size()}; }

 private:
  Bytes bytes_;
};

/// Files being written end in this, and are left behind only by a killed process.
constexpr std::string_view kPartialSuffix = ".partial";

/// Readers see the old file or the whole new one, even after a crash or on a full disk.
void write_atomically(const Path& path, std::span<const Bytes> parts);
void write_atomically(const Path& path, std::string_view text);

}  // namespace blockdraft
