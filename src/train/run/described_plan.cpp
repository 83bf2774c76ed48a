#include "train/run/described_plan.h"

#include "base/units.h"
#include "target/formats/quantisation.h"
#include "train/plan/estimates.h"
#include "train/run/exercises.h"
#include "train/run/run_data.h"
#include "train/run/run_source.h"
#include "train/run/run_start.h"

namespace blockdraft {

Json describe_plan(const TrainSettings& settings, const Machine& machine, int64_t longest_row, bool served) {
  const std::unique_ptr<FeatureSource> source = open_source(settings, served);
  RunConfig config = resolve(settings, source->info());
  const int64_t fitting = longest_row_that_fits({settings, config, *source, machine}, longest_row);
  if (fitting > config.batch_tokens) config.long_row = fitting;
  const Plan plan = make_plan({settings, config, *source, machine});
  Json described = plan.to_json();
  described["long_rows"] = estimate_long_rows({settings, config, *source, machine}, plan);
  TrainSettings resolved = settings;
  write_back(config, resolved);
  described["longest_row"] = std::min(fitting, longest_row);
  described["exercises"] = {{"most", kMostExercises}, {"tokens", exercise_tokens(config.batch_tokens)}};
  described["disk_gib"] = static_cast<double>(estimate_disk_bytes(config, std::ssize(plan.drafter_devices))) / kGiB;
  described["settings"] = resolved.to_json();
  try {
    if (!served) Quantisation::read(settings.target);
  } catch (const UserError& error) {
    described["warnings"].push_back(concat("`train` would refuse the target: ", error.what()));
  }
  return described;
}

}  // namespace blockdraft
