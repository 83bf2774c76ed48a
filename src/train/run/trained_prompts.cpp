#include "train/run/trained_prompts.h"

#include "base/arithmetic.h"
#include "train/run/run_folder.h"

namespace blockdraft {
namespace {

namespace fs = std::filesystem;

void append(std::string& bytes, uint64_t hash) { bytes.append(reinterpret_cast<const char*>(&hash), sizeof hash); }

/// For the micro-batches [first, end).
std::string entries(const Dataset& data, int64_t first, int64_t end) {
  std::string bytes;
  for (int64_t index = first; index < end; ++index) {
    for (const uint64_t hash : data.prompts_of(index)) append(bytes, hash);
  }
  return bytes;
}

/// The data as the first release drew it for the run with that identity. Nothing if it had other rows.
std::optional<Dataset> first_release_data(const Config& identity, TokenRows rows) {
  if (identity.section("data").get<std::string>("rows") != concat(std::hex, rows.fingerprint())) return {};
  const bool holds_out = identity.section("eval_data").get<std::string>("prompts").empty();
  return Dataset(std::move(rows), {.batch_tokens = identity.size("batch_tokens"),
                                   .anchors = identity.size("anchors"),
                                   .held_out_fraction = holds_out ? identity.get<double>("held_out") : 0,
                                   .max_held_out = identity.get<int64_t>("eval_prompts"),
                                   .seed = identity.get<uint64_t>("seed")});
}

/// For the first `steps` of that run. Later epochs repeat the first one's prompts.
std::string entries_of_steps(const Dataset& data, const Config& identity, int64_t steps) {
  return entries(data, 0, std::min(std::min(steps, data.size()) * identity.size("accumulate"), data.size()));
}

}  // namespace

PromptHashes read_trained_prompts(const Path& folder) {
  PromptHashes hashes;
  std::ifstream file(folder / kTrainedPromptsName, std::ios::binary);
  for (uint64_t hash = 0; file.read(reinterpret_cast<char*>(&hash), sizeof hash);) hashes.insert(hash);
  return hashes;
}

std::optional<std::string> recall_trained_prompts(const Path& run, TokenRows rows) {
  const Config identity = Config::read(run / "run.json").section("identity");
  const std::optional<Dataset> data = first_release_data(identity, std::move(rows));
  return data ? std::optional(entries_of_steps(*data, identity, identity.get<int64_t>("steps"))) : std::nullopt;
}

std::string all_prompts(const TokenRows& rows) {
  std::string bytes;
  for (int64_t row = 0; row < rows.size(); ++row) {
    append(bytes, hash_tokens(rows.read(row).prompt()));
    append(bytes, rows.conversation(row));
  }
  return bytes;
}

bool record_prompts(const Path& run, TokenRows rows) {
  RunFolder folder(run);
  folder.claim();
  const Config identity = Config(folder.record(), "run.json").section("identity");
  const std::optional<Dataset> data = first_release_data(identity, std::move(rows));
  if (!data) return false;
  const int64_t reached = std::ranges::max(folder.checkpoints().complete_steps());
  write_atomically(run / kTrainedPromptsName, entries_of_steps(*data, identity, reached));
  Json split = data->split().to_json();
  split["data"] = identity.section("data").get<std::string>("rows");
  folder.remember({{"split", split}});
  return true;
}

TrainedPromptsLog::TrainedPromptsLog(const Path& folder, const Dataset& data, int64_t accumulate,
                                     const RunLength& length, int64_t resumed_from)
    : path_(folder / kTrainedPromptsName),
      data_(data),
      accumulate_(accumulate),
      all_seen_(round_up(length.extended_after * accumulate, data.size()) + data.size()) {
  if (resumed_from == 0 || !fs::exists(path_)) {
    write_atomically(path_, entries(data, 0, std::min(resumed_from * accumulate, all_seen_)));
  }
  fs::resize_file(path_, fs::file_size(path_) / sizeof(uint64_t) * sizeof(uint64_t));  // a kill can tear an entry
  file_.open(path_, std::ios::app | std::ios::binary);
}

void TrainedPromptsLog::add_step(int64_t step) {
  file_ << entries(data_, (step - 1) * accumulate_, std::min(step * accumulate_, all_seen_)) << std::flush;
  require(file_.good(), "Cannot write ", path_.string(), ". If the disk is full, free space and run again to resume.");
}

}  // namespace blockdraft
