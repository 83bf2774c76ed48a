#include "tools/doctor/disk_checks.h"

#include <cstring>
#include <fcntl.h>
#include <random>

#include "base/device.h"
#include "base/units.h"
#include "train/run/run_folder.h"

namespace blockdraft::doctor {
namespace {

constexpr int64_t kWrittenBytes = 256 << 20;

class ScratchFolder {
 public:
  explicit ScratchFolder(const Path& parent) {
    std::string name = parent / "blockdraft-doctor-XXXXXX";
    const bool is_made = mkdtemp(name.data()) != nullptr;
    const std::string reason = std::generic_category().message(errno);
    require(is_made, "Cannot write in ", parent.string(), ": ", reason, ". Name another folder with --out.");
    path_ = name;
  }
  ScratchFolder(const ScratchFolder&) = delete;
  ScratchFolder& operator=(const ScratchFolder&) = delete;
  ~ScratchFolder() {
    std::error_code ignored;
    std::filesystem::remove_all(path_, ignored);
  }

  Path file() const { return path_ / "file"; }

 private:
  Path path_;
};

}  // namespace

Check check_locks(const Path& folder) {
  return run_check("locks", [&] {
    const ScratchFolder scratch(folder);
    const File first(scratch.file(), O_RDWR | O_CREAT);
    const File second(scratch.file(), O_RDWR);
    require(
        take_lock(first) == Lock::kTaken && take_lock(second) == Lock::kBusy,
        "This file system has no working locks. Training goes on, but nothing keeps a second run out of its folder.");
    return "a second run is kept out";
  });
}

Check check_disk(const Path& folder) {
  return run_check("disk", [&] {
    const ScratchFolder scratch(folder);
    std::vector<uint64_t> words(kWrittenBytes / sizeof(uint64_t));
    std::ranges::generate(words, std::mt19937_64(std::random_device()()));  // so that they cannot be compressed
    const double started = now_seconds();
    write_atomically(scratch.file(), std::array{std::as_bytes(std::span(words))});
    const double seconds = now_seconds() - started;
    const MappedFile written(scratch.file());
    require(written.bytes().size() == kWrittenBytes &&
                std::memcmp(written.bytes().data(), words.data(), kWrittenBytes) == 0,
            "A file reads back differently than it was written.");
    return concat("writes ", gigabytes_per_second(kWrittenBytes / seconds), ", ",
                  gibibytes(static_cast<int64_t>(std::filesystem::space(folder).available)), " free");
  });
}

}  // namespace blockdraft::doctor
