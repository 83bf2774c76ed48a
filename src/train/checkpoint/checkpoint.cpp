#include "train/checkpoint/checkpoint.h"

#include <algorithm>
#include <charconv>
#include <iomanip>

#include <ATen/ops/zeros.h>

#include "base/checksum.h"
#include "base/error.h"

namespace blockdraft {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kStepPrefix = "step-";

/// Not damage, so nothing falls back past it.
class LaterFormat : public UserError {
 public:
  using UserError::UserError;
};

std::string part_name(int64_t rank, int64_t workers) { return concat("part-", rank, "-of-", workers, ".safetensors"); }

int64_t leading_number(std::string_view text) {
  int64_t number = 0;
  std::from_chars(text.data(), text.data() + text.size(), number);
  return number;
}

/// Covers the file's place too, so that one copied from another step or worker is found out.
std::string checksum_of(const Path& path, const NamedTensors& tensors, const Metadata& metadata) {
  uint64_t sum = checksum((path.parent_path().filename() / path.filename()).string());
  for (const auto& [key, value] : metadata) {
    if (key != "checksum") sum = checksum(concat(key, "=", value), sum);
  }
  for (const auto& [name, tensor] : tensors) {
    sum = checksum(bytes_of(tensor), checksum(concat(name, tensor.sizes(), tensor.scalar_type()), sum));
  }
  return concat(std::hex, sum);
}

/// Adds what two stretches of one vector have in common.
void add_overlap(const at::Tensor& to, int64_t to_start, const at::Tensor& from, int64_t from_start) {
  const int64_t start = std::max(to_start, from_start);
  const int64_t length = std::min(to_start + to.size(0), from_start + from.size(0)) - start;
  if (length > 0) to.narrow(0, start - to_start, length).add_(from.narrow(0, start - from_start, length));
}

NamedTensors read_verified(const Path& path) {
  TensorFile file = read_safetensors(path);
  const bool intact = file.metadata["checksum"] == checksum_of(path, file.tensors, file.metadata);
  require(intact, path.string(), " does not match its checksum.");
  if (leading_number(file.metadata["format_version"]) > Checkpoints::kFormatVersion) {
    throw LaterFormat(concat(path.string(), " was written by a later version of blockdraft. Upgrade to resume it."));
  }
  return std::move(file.tensors);
}

}  // namespace

void verify_checkpoint_file(const Path& path) { read_verified(path); }

std::vector<int64_t> Checkpoints::complete_steps() const {
  while (true) {
    const std::vector<int64_t> begun = begun_steps();
    std::vector<int64_t> steps = begun;
    std::erase_if(steps, [&](int64_t step) { return files_of(step).empty(); });
    // A run that is going on may have replaced all that were listed.
    if (!steps.empty() || begun == begun_steps()) return steps;
  }
}

int64_t Checkpoints::recover(const std::function<void(const std::string&)>& warn) const {
  std::vector<int64_t> steps = complete_steps();
  std::map<int64_t, std::string> damaged;
  for (; !steps.empty(); steps.pop_back()) {
    try {
      std::ranges::for_each(files_of(steps.back()), verify_checkpoint_file);
      break;
    } catch (const LaterFormat&) {
      throw;
    } catch (const UserError& error) {
      damaged[steps.back()] = error.what();
    }
  }
  if (steps.empty() && !damaged.empty()) {
    refuse("Every checkpoint in ", folder_.string(), " is damaged: ", damaged.rbegin()->second,
           " Restore one, or delete that folder to train from the start.");
  }

  const int64_t resumed = steps.empty() ? 0 : steps.back();
  for (const int64_t step : begun_steps()) {
    if (damaged.contains(step)) {
      const Path aside = folder_ / concat("damaged-", folder_of(step).filename().string());
      fs::remove_all(aside);
      fs::rename(folder_of(step), aside);
      warn(concat("The checkpoint of step ", step, " is damaged: ", damaged[step], " It is now ", aside.string(),
                  ", and the run goes on from step ", resumed, "."));
    } else if (step > resumed) {
      fs::remove_all(folder_of(step));
      warn(concat("The checkpoint of step ", step, " is incomplete, so the run goes on from step ", resumed, "."));
    }
  }
  return resumed;
}

void Checkpoints::restore(int64_t step, const StatePart& part) const {
  std::vector<Path> paths = files_of(step);
  require(!paths.empty(), folder_of(step).string(), " is incomplete. Every process must see the same --out folder.");
  if (part.whole && std::ssize(paths) == part.workers) paths = {paths[part.rank]};
  std::vector<NamedTensors> saved;
  saved.reserve(paths.size());
  for (const Path& path : paths) saved.push_back(read_safetensors(path).tensors);

  for (const auto& [name, tensor] : part.tensors) {
    for (const NamedTensors& file : saved) {
      require(file.contains(name), folder_of(step).string(), " lacks ", name, ", so it is not of this run.");
      const at::Tensor& stored = file.at(name);
      require(stored.dim() == tensor.dim() && stored.scalar_type() == tensor.scalar_type(), folder_of(step).string(),
              " holds ", name, " as ", stored.scalar_type(), " ", stored.sizes(), ", so it is not of this run.");
    }
    if (tensor.dim() == 0) {
      tensor.copy_(saved.front().at(name));
      continue;
    }
    const at::Tensor values = at::zeros(tensor.sizes(), at::kFloat);
    const auto start_of = [&](int64_t rank, const at::Tensor& shard) { return part.whole ? 0 : rank * shard.size(0); };
    for (int64_t rank = 0; rank < std::ssize(saved); ++rank) {
      const at::Tensor& shard = saved[rank].at(name);
      add_overlap(values, start_of(part.rank, tensor), shard, start_of(rank, shard));
    }
    tensor.copy_(part.whole ? values.div_(std::ssize(saved)) : values);
  }
}

void Checkpoints::save(int64_t step, const StatePart& part) const {
  std::error_code error;
  fs::create_directories(folder_of(step), error);
  require(!error, "Cannot create ", folder_of(step).string(), ": ", error.message(), ".");
  const Path path = folder_of(step) / part_name(part.rank, part.workers);
  Metadata metadata{{"format_version", concat(kFormatVersion)}};
  metadata["checksum"] = checksum_of(path, part.tensors, metadata);
  write_safetensors(path, part.tensors, metadata);
}

void Checkpoints::prune(int64_t keep, int64_t spared) const {
  const std::vector<int64_t> complete = complete_steps();
  if (std::ssize(complete) < keep) return;
  for (const int64_t step : begun_steps()) {
    if (step < complete[complete.size() - keep] && step != spared) fs::remove_all(folder_of(step));
  }
}

bool Checkpoints::rewind_to(int64_t step) const {
  try {
    read(step);
  } catch (const UserError&) {
    return false;
  }
  for (const int64_t later : begun_steps()) {
    if (later > step) fs::remove_all(folder_of(later));
  }
  return true;
}

std::vector<NamedTensors> Checkpoints::read(int64_t step) const {
  const std::vector<Path> paths = files_of(step);
  require(!paths.empty(), folder_of(step).string(),
          " is incomplete, or has been pruned. Name the run's folder to take ", "its newest checkpoint.");
  std::vector<NamedTensors> parts(paths.size());
  try {
    std::ranges::transform(paths, parts.begin(), read_verified);
  } catch (const fs::filesystem_error& error) {
    refuse("Cannot read ", folder_of(step).string(), ", which may just have been pruned: ", error.code().message(),
           ".");
  }
  return parts;
}

Path Checkpoints::folder_of(int64_t step) const {
  return folder_ / concat(kStepPrefix, std::setw(8), std::setfill('0'), step);
}

std::vector<int64_t> Checkpoints::begun_steps() const {
  std::vector<int64_t> steps;
  if (!fs::is_directory(folder_)) return steps;
  for (const auto& entry : fs::directory_iterator(folder_)) {
    const std::string name = entry.path().filename();
    const int64_t step = name.starts_with(kStepPrefix) ? leading_number(name.substr(kStepPrefix.size())) : 0;
    if (entry.is_directory() && entry.path() == folder_of(step)) steps.push_back(step);
  }
  std::ranges::sort(steps);
  return steps;
}

std::vector<Path> Checkpoints::files_of(int64_t step) const {
  std::error_code absent;
  const int64_t entries = std::distance(fs::directory_iterator(folder_of(step), absent), {});
  for (int64_t workers = entries; workers > 0; --workers) {
    std::vector<Path> files;
    while (fs::exists(folder_of(step) / part_name(std::ssize(files), workers))) {
      files.push_back(folder_of(step) / part_name(std::ssize(files), workers));
    }
    if (std::ssize(files) == workers) return files;
  }
  return {};
}

}  // namespace blockdraft
