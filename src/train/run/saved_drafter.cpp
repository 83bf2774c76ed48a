#include "train/run/saved_drafter.h"

#include <set>

#include <ATen/ops/cat.h>

#include "base/checksum.h"
#include "drafter/io/layout.h"
#include "target/any_family.h"
#include "train/config/drafter_shape.h"
#include "train/run/run_folder.h"

namespace blockdraft {
namespace {

namespace fs = std::filesystem;

/// Runs of format version 1 did not record their drafter's config, so it is worked out as that run did.
DrafterConfig drafter_of(const RunFolder& run, const Path& target_folder, const TargetInfo& target) {
  const Config record(run.record(), (run.path() / "run.json").string());
  if (record.has("drafter")) {
    DrafterConfig config = read_zlab_config(record.section("drafter"), target);
    config.check_against(target, concat("The drafter of ", run.path().string()));
    return config;
  }
  if (fs::exists(run.drafter() / "config.json")) return read_drafter_config(run.drafter(), target);

  const Config identity = record.section("identity");
  const std::string target_config = concat(std::hex, checksum(read_json(target_folder / "config.json").dump()));
  require(identity.section("target").get<std::string>("config") == target_config, run.path().string(),
          " was trained for a target with another config.json. Name that one with --target.");
  Json shape = identity.values();
  for (const char* content : {"target", "init", "data", "eval_data"}) shape.erase(content);
  TrainSettings settings = TrainSettings::from_json(shape);
  if (!identity.section("init").get<std::string>("weights", "").empty()) {
    settings.init = Config::read(run.summary()).section("settings").get<std::string>("init");
  }
  return resolve_drafter(settings, target);
}

int64_t step_of(const Path& folder, const Checkpoints& checkpoints) {
  for (const int64_t step : checkpoints.complete_steps()) {
    if (checkpoints.folder_of(step) == folder) return step;
  }
  refuse(folder.string(), " is not a complete checkpoint. Name the run's folder to take its newest.");
}

/// The list is read anew after each failure, since a run that goes on prunes the old and adds the new.
Buckets read_newest(const RunFolder& run, const std::function<Buckets(int64_t)>& read,
                    std::vector<std::string>& warnings) {
  std::set<int64_t> tried;
  while (true) {
    std::vector<int64_t> steps = run.checkpoints().complete_steps();
    std::erase_if(steps, [&](int64_t step) { return tried.contains(step); });
    require(!steps.empty(), run.path().string(), " has no checkpoint that can be read. ", join(warnings, " "));
    try {
      return read(steps.back());
    } catch (const UserError& error) {
      tried.insert(steps.back());
      if (!fs::exists(run.checkpoints().folder_of(steps.back()))) continue;
      warnings.push_back(concat("The checkpoint of step ", steps.back(), " is passed over: ", error.what()));
    }
  }
}

}  // namespace

Buckets read_saved_weights(const Checkpoints& checkpoints, int64_t step, const DrafterConfig& config,
                           const FeatureScales& scales, bool local_sgd) {
  const std::vector<NamedTensors> parts = checkpoints.read(step);
  const std::string misfit = concat(checkpoints.folder_of(step).string(), " does not fit the drafter in run.json.");
  Buckets weights = allocate_buckets(config, at::kBFloat16);
  for (size_t bucket = 0; bucket < weights.size(); ++bucket) {
    const std::string name = concat(kMasterPrefix, bucket);
    std::vector<Tensor> pieces;
    for (const NamedTensors& part : parts) {
      require(part.contains(name), misfit);
      pieces.push_back(part.at(name));
    }
    Tensor values = local_sgd ? pieces.front().to(at::kDouble) : at::cat(pieces);
    if (local_sgd) {  // in fp64, in which the mean of equal weights is exact
      for (const Tensor& piece : std::span(pieces).subspan(1)) values.add_(piece);
      values = values.div_(std::ssize(pieces)).to(at::kFloat);
    }
    require(values.size(0) >= weights[bucket].size(0), misfit);
    weights[bucket].copy_(values.narrow(0, 0, weights[bucket].size(0)));
  }
  scales.fold_into(config, weights);
  return weights;
}

std::vector<std::string> write_saved_drafter(const Path& source, const Path& target_folder, const Path& out,
                                             bool weights) {
  const Path named = fs::weakly_canonical(source);
  const bool is_run = fs::exists(named / "run.json");
  const Path folder = is_run ? named : named.parent_path().parent_path();
  require(is_run_record(folder / "run.json"), (folder / "run.json").string(),
          " is not the record of a run, or is damaged. Name a drafter's own folder.");
  const RunFolder run(folder);
  require(!run.record().empty(), run.path().string(), " is a run with no checkpoint yet. Wait for its first",
          fs::exists(run.best()) ? concat(", or name ", run.best().string()) : "", ".");
  const TargetInfo target = read_target_info(target_folder);
  const DrafterConfig config = drafter_of(run, target_folder, target);
  std::vector<std::string> warnings;
  if (!weights) {
    write_json(out / "config.json", zlab_config(config, target));
    return warnings;
  }
  const Config record(run.record(), "run.json");
  const FeatureScales scales = run.recorded_scales(run.record(), config);
  const bool local_sgd = record.section("identity").get<int64_t>("sync_every") > 1;
  const auto read = [&](int64_t step) {
    return read_saved_weights(run.checkpoints(), step, config, scales, local_sgd);
  };
  write_drafter(out, config, target,
                is_run ? read_newest(run, read, warnings) : read(step_of(named, run.checkpoints())));
  return warnings;
}

}  // namespace blockdraft
