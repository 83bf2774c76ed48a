#include "train/run/best_drafter.h"

#include <cstdio>
#include <fcntl.h>

namespace blockdraft {
namespace {

namespace fs = std::filesystem;

constexpr const char* kEvaluationFile = "evaluation.json";
constexpr int kEvaluationVersion = 1;

/// A folder that cannot say how good it is gives way to the next evaluation.
double score_of(const Path& folder) {
  try {
    return Config::read(folder / kEvaluationFile).get<double>("acceptance_length");
  } catch (const UserError&) {
    return 0;
  }
}

void replace_folder(const Path& folder, const Path& replacement) {
  if (!fs::exists(folder)) return fs::rename(replacement, folder);
  if (renameat2(AT_FDCWD, replacement.c_str(), AT_FDCWD, folder.c_str(), RENAME_EXCHANGE) == 0) return;
  // Network file systems cannot exchange folders. The config is the same throughout a run, so the drafter is whole
  // after each rename. The score goes last, so that a run which is killed here replaces the folder again.
  for (const Path& file : std::vector<Path>(fs::directory_iterator(replacement), {})) {
    if (file.filename() != kEvaluationFile) fs::rename(file, folder / file.filename());
  }
  fs::rename(replacement / kEvaluationFile, folder / kEvaluationFile);
}

}  // namespace

BestDrafter::BestDrafter(Path folder)
    : folder_(std::move(folder)),
      work_(concat(folder_.string(), kPartialSuffix)),
      states_(work_),
      score_(score_of(folder_)) {}

void BestDrafter::expect(const Json& evaluation) {
  const double score = evaluation.value("acceptance_length", 0.0);
  if (score <= score_) return;
  score_ = score;
  expected_[evaluation["step"]] = evaluation;
}

void BestDrafter::update(const Writer& write) {
  if (expected_.empty()) return;
  std::vector<int64_t> arrived = states_.complete_steps();
  std::erase_if(arrived, [&](int64_t step) { return !expected_.contains(step); });
  if (arrived.empty()) return;

  Json evaluation = expected_[arrived.back()];
  const Path staged = work_ / "drafter";
  fs::remove_all(staged);
  write(evaluation, staged);
  evaluation["format_version"] = kEvaluationVersion;
  write_json(staged / kEvaluationFile, evaluation);
  replace_folder(folder_, staged);
  fs::remove_all(staged);
  for (const int64_t step : arrived) fs::remove_all(states_.folder_of(step));
  expected_.erase(expected_.begin(), expected_.upper_bound(arrived.back()));
}

void BestDrafter::clear_states() {
  fs::remove_all(work_);
  expected_.clear();
  score_ = score_of(folder_);
}

}  // namespace blockdraft
