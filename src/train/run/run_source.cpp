#include "train/run/run_source.h"

#include "features/server/server_source.h"
#include "features/target_source.h"
#include "target/any_family.h"
#include "train/run/upcoming_rows.h"

namespace blockdraft {
namespace {

constexpr int64_t kMicroBatchesAheadPerServer = 4;  // so that it has a full pass waiting behind the one that it runs

StateLayout layout_of(const ServerClient& servers, const RunConfig& config) {
  return {config.drafter.taps, config.target, servers.gives_final_state()};
}

}  // namespace

std::unique_ptr<FeatureSource> open_source(const TrainSettings& settings, bool served, ReadAhead* rows) {
  if (!served) return open_target_source(settings.target);
  return server_source(settings.target, read_target_info(settings.target, settings.rope_scaling == "target"), rows);
}

std::unique_ptr<ReadAhead> read_ahead_from(ServerClient* servers, const RunConfig& config) {
  return servers != nullptr ? std::make_unique<ReadAhead>(*servers, layout_of(*servers, config)) : nullptr;
}

void start_reading(ReadAhead& rows, const PipelineInputs& inputs, bool cached) {
  // Each target worker must find the micro-batch that it has claimed among those that are requested.
  const int64_t ahead = std::ssize(inputs.plan.target_devices) + kMicroBatchesAheadPerServer * rows.client().servers();
  rows.start(upcoming_rows(inputs, cached), ahead, inputs.config.batch_tokens);
}

void require_servable_features(const ServerClient& servers, const RunConfig& config) {
  require(servers.gives_final_state() || !config.features().final_hidden,
          "With --no-server-final-state the target gives no logits. Train with --loss ce and --labels data, and not "
          "DSpark.");
}

void require_servable_rows(const ServerClient& servers, int64_t longest_row, int64_t batch_tokens) {
  const int64_t most = servers.longest_row();
  require(longest_row <= most, "Rows have up to ", longest_row, " tokens, and a feature server takes only ", most,
          ". Raise its --max-model-len, or train with --max-length ", most,
          most < batch_tokens ? concat(" and --batch-tokens ", most) : "", ".");
}

Json record_of(const ServerFindings& findings, const ServerClient& servers, const RunConfig& config) {
  return {{"layer_ids", layout_of(servers, config).layer_ids},
          {"unchecked_layer_ids", findings.unchecked_layer_ids},
          {"sample", findings.sample}};
}

}  // namespace blockdraft
