#include "train/run/extension.h"

#include "train/pipeline/schedule.h"

namespace blockdraft {

RunLength as_extended(RunLength length, const Json& record) {
  const Config extension = Config(record, "run.json").section("extension");
  length.extended_after = extension.get<int64_t>("after", 0);
  length.kept_warmup = extension.get<int64_t>("warmup_steps", 0);
  length.kept_ramp = extension.get<int64_t>("ramp_steps", 0);
  return length;
}

int64_t extend_run(RunFolder& folder, const RunConfig& config, const RunLength& length, const Json& identity,
                   int64_t reached, const std::function<void(const std::string&)>& warn) {
  const Config recorded = Config(folder.record(), "run.json").section("identity");
  const Schedule old{.config = config, .length = as_extended({.steps = recorded.size("steps")}, folder.record())};
  require(length.steps > reached, folder.path().string(), " has reached step ", reached, ", and --extend asks for ",
          length.steps, " in all. Give more --steps, or more --epochs and no --steps.");
  require(length.steps != old.steps() || recorded.values()["data"] != identity["data"], "The run keeps its ",
          length.steps, " steps, so there is nothing to extend. --epochs counts only if no --steps are given.");

  // The checkpoints go first, because until the record changes they are those of a run that merely has less done.
  int64_t from = reached;
  if (const int64_t stable = old.last_before_decay(); stable > 0 && stable < reached) {
    if (folder.checkpoints().rewind_to(stable)) {
      from = stable;
    } else {
      warn(concat("The checkpoint of step ", stable, ", before the decay, is missing or damaged. The run goes on from ",
                  "step ", reached, ", and its learning rate rises again."));
    }
  }
  // The decay is laid out after the warm-up, so a run that is shortened within it counts fewer steps as warm-up.
  const int64_t usual_warmup = Schedule{.config = config, .length = {.steps = length.steps}}.warmup_steps();
  const int64_t warmup = std::min(old.warmup_steps(), std::max(from, usual_warmup));
  folder.remember({{"identity", identity},
                   {"extension", {{"after", from}, {"warmup_steps", warmup}, {"ramp_steps", old.ramp_steps()}}}});
  return from;
}

}  // namespace blockdraft
