#include "train/run/trained_prompts.h"

#include "base/arithmetic.h"

namespace blockdraft {

namespace fs = std::filesystem;

PromptHashes read_trained_prompts(const Path& folder) {
  PromptHashes hashes;
  std::ifstream file(folder / kTrainedPromptsName, std::ios::binary);
  for (uint64_t hash = 0; file.read(reinterpret_cast<char*>(&hash), sizeof hash);) hashes.insert(hash);
  return hashes;
}

TrainedPromptsLog::TrainedPromptsLog(const Path& folder, const Dataset& data, int64_t accumulate,
                                     const RunLength& length, int64_t resumed_from)
    : path_(folder / kTrainedPromptsName),
      data_(data),
      accumulate_(accumulate),
      all_seen_(round_up(length.extended_after * accumulate, data.size()) + data.size()) {
  if (resumed_from == 0 || !fs::exists(path_)) write_atomically(path_, entries(0, resumed_from * accumulate));
  fs::resize_file(path_, fs::file_size(path_) / sizeof(uint64_t) * sizeof(uint64_t));  // a kill can tear an entry
  file_.open(path_, std::ios::app | std::ios::binary);
}

void TrainedPromptsLog::add_step(int64_t step) {
  file_ << entries((step - 1) * accumulate_, step * accumulate_) << std::flush;
  require(file_.good(), "Cannot write ", path_.string(), ". If the disk is full, free space and run again to resume.");
}

std::string TrainedPromptsLog::entries(int64_t first, int64_t end) const {
  std::string bytes;
  for (int64_t index = first; index < std::min(end, all_seen_); ++index) {
    for (const uint64_t hash : data_.prompts_of(index)) bytes.append(reinterpret_cast<const char*>(&hash), sizeof hash);
  }
  return bytes;
}

}  // namespace blockdraft
