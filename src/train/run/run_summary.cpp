#include "train/run/run_summary.h"

#include "train/run/warnings.h"

namespace blockdraft {
namespace {

constexpr int kSummaryVersion = 1;

}  // namespace

Json first_summary(const TrainSettings& settings, const RunConfig& config, const Plan& plan, const Dataset& data,
                   const Json& start, const EvalSet& held_out) {
  const Dataset::Counts& counts = data.counts();
  Json summary = {{"format_version", kSummaryVersion},
                  {"finished", false},
                  {"resumed_from", start["resumed_from"]},
                  {"settings", settings.to_json()},
                  {"plan", plan.to_json()},
                  {"agreement", start["agreement"]},
                  {"acceptance_length", nullptr},
                  {"drafter", nullptr},
                  {"data",
                   {{"rows", counts.rows},
                    {"tokens", counts.tokens},
                    {"shared_tokens", counts.shared_tokens},
                    {"cut_rows", counts.cut_rows},
                    {"untrainable_rows", counts.untrainable_rows},
                    {"longest_row", counts.longest_row},
                    {"micro_batches", data.size()},
                    {"held_out_prompts", start["replies"].size()}}}};
  summary["settings"]["extend"] = false;  // these settings are those of the run as it now is
  if (held_out.size() > 0) {
    summary["lookup_acceptance_length"] = held_out.lookup_rounds(config.drafter.drafts()).acceptance_length();
    summary["looping_share"] = looping_share(held_out);
  }
  return summary;
}

Json describe_workers(const std::vector<WorkerReport>& workers, int64_t rank) {
  Json described = Json::array();
  for (const WorkerReport& worker : workers) {
    described.push_back({{"role", worker.role_name()},
                         {"device", worker.device},
                         {"process", rank},
                         {"micro_batches", worker.micro_batches},
                         {"busy_seconds", worker.busy_seconds},
                         {"waiting_seconds", worker.waiting_seconds}});
  }
  return described;
}

Json describe_result(const PipelineResult& result, const Json& workers) {
  Json all = Json::array();
  for (const Json& some : workers) all.insert(all.end(), some.begin(), some.end());
  return {{"steps", result.last_step},
          {"graphs", result.used_graphs},
          {"shapes", result.shapes},
          {"bottleneck", bottleneck(result.workers)},
          {"workers", all}};
}

}  // namespace blockdraft
