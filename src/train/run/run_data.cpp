#include "train/run/run_data.h"

#include "train/run/trained_prompts.h"

namespace blockdraft {
namespace {

/// How far back from its anchor a block can see, or 0 if some layer sees the whole row.
int64_t reach_of(const DrafterConfig& drafter) {
  const auto [least, most] = std::ranges::minmax(drafter.layers, {}, &ops::Visibility::window);
  return least.window > 0 ? most.window : 0;
}

}  // namespace

RowLimits RowLimits::recorded(const Json& record, int64_t batch_tokens) {
  const Config limits = Config(record, "run.json").section("row_limits");
  return {limits.get("training", batch_tokens), limits.get("evaluation", batch_tokens), limits.get<int64_t>("tree", 0)};
}

RowLimits RowLimits::fitting(const PlanInputs& inputs, const Cluster& cluster, int64_t longest_row,
                             const SharedPrefixes& prefixes, int64_t max_length) {
  const int64_t batch_tokens = inputs.config.batch_tokens;
  const int64_t row = std::min(longest_row, max_length);
  int64_t tree = 0;  // takes the buffers of long rows, which are larger than a micro-batch
  for (const RowTree& each : prefixes.trees(max_length)) tree = std::max({tree, each.tokens, row, batch_tokens + 1});
  const auto fitting_part = [&](int64_t wanted) {
    const Json everywhere = cluster.gather(longest_row_that_fits(inputs, wanted));
    return std::min_element(everywhere.begin(), everywhere.end())->get<int64_t>();
  };
  const int64_t of_row = fitting_part(row);
  const int64_t of_tree = tree > 0 ? std::max(fitting_part(tree), of_row) : 0;
  return {.training = of_row < row ? of_row : std::max(max_length, batch_tokens),
          .evaluation = of_row,
          .tree = of_tree > batch_tokens ? of_tree : 0};
}

DatasetSettings dataset_settings(const RunConfig& config, int64_t row_limit) {
  return {.batch_tokens = config.batch_tokens,
          .anchors = config.anchors,
          .seed = config.seed,
          .copy_share = config.copy_share,
          .row_limit = row_limit,
          .reach = reach_of(config.drafter)};
}

Dataset open_data(TokenRows rows, const DatasetSettings& settings, const RunConfig& config, const Json& record) {
  DataHistory history;
  const Config split = Config(record, "run.json").section("split");
  if (record.contains("split") && split.get<std::string>("data") != concat(std::hex, rows.fingerprint())) {
    history.split = Split::from_json(split);
  } else if (!config.init.empty() && settings.held_out_fraction > 0) {
    history.trained = read_trained_prompts(config.init);
  }
  return {std::move(rows), settings, history};
}

}  // namespace blockdraft
