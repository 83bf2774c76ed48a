#include "features/feature_cache.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>

#include "base/device.h"
#include "base/error.h"
#include "base/units.h"

namespace blockdraft {
namespace {

/// Reserves the space first, because a mapped page that the disk cannot take kills the process.
void* map_scratch_file(const Path& folder, int64_t bytes) {
  const Path path = folder / concat("features.", getpid(), kPartialSuffix);
  const File file(path, O_RDWR | O_CREAT | O_EXCL);
  std::filesystem::remove(path);
  require(posix_fallocate(file.descriptor(), 0, bytes) == 0, folder.string(), " has no room for ", gibibytes(bytes),
          " of features. Free that much, or drop --cache-features.");
  void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file.descriptor(), 0);
  require(memory != MAP_FAILED, "Cannot map a file in ", folder.string(), ". Use --cache-features memory.");
  return memory;
}

}  // namespace

FeatureCache::FeatureCache(at::IntArrayRef shape, at::ScalarType dtype, const std::optional<Path>& folder)
    : states_(shape[0]) {
  const auto bytes = static_cast<int64_t>(c10::multiply_integers(shape) * c10::elementSize(dtype));
  if (folder) {
    const auto unmap = [bytes](void* memory) { munmap(memory, bytes); };
    storage_ = at::from_blob(map_scratch_file(*folder, bytes), shape, unmap, at::dtype(dtype));
  } else {
    require(bytes < describe(at::kCPU).free_bytes / 4 * 3, "The features take ", gibibytes(bytes),
            ", which is over three quarters of this machine's memory. Use --cache-features disk.");
    storage_ = at::empty(shape, dtype);
  }
}

at::Tensor FeatureCache::find(int64_t group, int64_t tokens) const {
  return states_[group] == kKept ? storage_[group].narrow(0, 0, tokens) : at::Tensor();
}

void FeatureCache::keep(int64_t group, const at::Tensor& features) {
  if (State expected = kAbsent; !states_[group].compare_exchange_strong(expected, kBeingWritten)) return;
  storage_[group].narrow(0, 0, features.size(0)).copy_(features);
  states_[group] = kKept;
}

}  // namespace blockdraft
