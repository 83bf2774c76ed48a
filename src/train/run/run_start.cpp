#include "train/run/run_start.h"

#include "drafter/io/layout.h"
#include "train/run/extension.h"

namespace blockdraft {

TrainSettings with_recorded_defaults(TrainSettings settings, const Json& record) {
  if (!record.contains("identity")) return settings;
  const Json& identity = record["identity"];
  if (!settings.precision) settings.precision = identity.value("precision", "");
  if (!settings.target_precision && settings.precision == identity.value("precision", "")) {
    settings.target_precision = identity.value("target_precision", "");
  }
  if (!settings.weighting) settings.weighting = identity.value("weighting", "");
  return settings;
}

Machine machine_for(const TrainSettings& settings) {
  return settings.sync_every > 1 ? Machine() : Machine::measured(settings.cache_dir);
}

Plan resumed_plan(const PlanInputs& inputs, const Json& record) {
  PlanInputs as_before = inputs;
  if (record.contains("chunk_anchors")) {
    as_before.settings.chunk_anchors = inputs.settings.chunk_anchors.value_or(record["chunk_anchors"]);
    as_before.settings.head_rows = inputs.settings.head_rows.value_or(record["head_rows"]);
  }
  Plan plan = make_plan(as_before);
  return plan.fits() ? plan : make_plan(inputs);
}

int64_t begin_run(RunFolder& folder, const RunConfig& config, bool extends, const Warn& warn) {
  if (extends) warn("There is no checkpoint to extend, so the run begins at its first step.");
  if (!config.init.empty() && read_initial_config(config.init, config.target).scales.soft_cap > 0) {
    warn("The drafter of --init has a soft cap on its logits. The new one is trained without it.");
  }
  if (std::filesystem::exists(folder.best())) {
    const Path aside = folder.path() / "best-before-restart";
    std::filesystem::remove_all(aside);
    std::filesystem::rename(folder.best(), aside);
    warn(concat("The run begins anew. The best drafter of its last attempt is now ", aside.string(), "."));
  }
  return folder.checkpoints().recover(warn);
}

int64_t resume_run(RunFolder& folder, const RunConfig& config, const RunLength& length, const Dataset& data,
                   const Json& identity, bool extends, const Warn& warn) {
  const Json recorded = folder.record()["identity"];
  const std::vector<std::string> extensible{"steps", "epochs", "data"};
  const bool keeps_prompts = folder.record().contains("split") ||
                             (data.held_out().empty() && recorded.value("eval_data", Json()) == identity["eval_data"]);
  require(!extends || keeps_prompts || recorded.value("data", Json()) == identity["data"],
          "An earlier version began this run, and did not record which prompts it holds out. They follow from the "
          "rows that it had, which are not at hand. Run its command again with the --data that it had, which "
          "records them, and then extend it.");
  folder.require_same(identity, extensible, extends);
  const int64_t reached = folder.checkpoints().recover(warn);
  const auto is_kept = [&](const std::string& name) { return recorded.value(name, identity[name]) == identity[name]; };
  if (std::ranges::all_of(extensible, is_kept)) return reached;
  return extend_run(folder, config, length, identity, reached, warn);
}

}  // namespace blockdraft
