#include "tools/doctor/training_check.h"

#include "base/units.h"
#include "features/target_source.h"
#include "train/pipeline/pipeline.h"
#include "train/run/backends.h"
#include "train/run/run_data.h"

namespace blockdraft::doctor {
namespace {

constexpr int64_t kSteps = 8;
constexpr int64_t kRows = 16;
constexpr int64_t kRowTokens = 64;
constexpr int64_t kTokensUsed = 32;  // of the vocabulary, so that there is something to learn at once
constexpr double kLossTolerance = 0.01;
constexpr double kLeastFall = 0.05;

TargetConfig tiny_target() {
  const Json keys{{"model_type", "qwen3"},    {"vocab_size", 1024},     {"hidden_size", 256},
                  {"intermediate_size", 512}, {"num_hidden_layers", 2}, {"num_attention_heads", 4},
                  {"num_key_value_heads", 2}, {"head_dim", 64}};
  return TargetConfig::parse({keys, "The tiny target"});
}

Dataset tiny_data(const RunConfig& config) {
  Random random(config.seed, Purpose::kBenchmark);
  std::vector<Row> rows(kRows, {std::vector<int32_t>(kRowTokens), std::vector<uint8_t>(kRowTokens, 1)});
  for (Row& row : rows) std::ranges::generate(row.tokens, [&] { return random.below(kTokensUsed); });
  return {TokenRows::copy_of(rows, config.target.vocabulary), dataset_settings(config, 0)};
}

std::vector<double> losses_of(const std::vector<at::Device>& workers, const Cluster& cluster, int64_t accumulate) {
  std::vector<std::string> devices(workers.size());
  std::ranges::transform(workers, devices.begin(), &at::Device::str);
  const TrainSettings settings = TrainSettings::from_json({{"target_devices", devices},
                                                           {"drafter_devices", devices},
                                                           {"layers", 1},
                                                           {"block_size", 8},
                                                           {"batch_tokens", 2 * kRowTokens},
                                                           {"anchors", 16},
                                                           {"accumulate", accumulate},
                                                           {"steps", kSteps},
                                                           {"lr", 1e-3},
                                                           {"stall_timeout", 120}});
  const std::unique_ptr<FeatureSource> source = random_target_source(tiny_target(), settings.seed);
  const RunConfig config = resolve(settings, source->info());
  const Plan plan = make_plan({settings, config, *source, Machine(), cluster.size});
  plan.require_fit();
  const Backends backends(plan, settings);
  backends.freeze();  // tuning would take most of the time
  source->load({config.features(), backends.of_targets(), backends.of_drafters()}, no_progress);
  const Dataset data = tiny_data(config);
  const EvalData no_evaluation;
  std::vector<double> losses;
  run_pipeline({.config = config,
                .length = resolve_length(settings, config, data.size()),
                .plan = plan,
                .data = data,
                .evaluation = no_evaluation,
                .source = *source,
                .targets = backends.of_targets(),
                .drafters = backends.of_drafters(),
                .cluster = cluster},
               {.on_step = [&](const StepReport& report) { losses.push_back(report.figures.loss); }});
  return losses;
}

}  // namespace

Check check_training(const std::vector<at::Device>& workers, const Cluster& cluster) {
  const std::string where = cluster.process_group.empty() ? concat("on ", join(workers)) : "in all processes";
  return run_check("training " + where, [&] {
    const int64_t count = cluster.size * std::ssize(workers);
    const std::vector<double> together = losses_of(workers, cluster, count);
    const std::vector<double> alone = losses_of({workers.front()}, {}, count);
    double largest = 0;
    for (size_t step = 0; step < kSteps; ++step) {
      const double difference = std::abs(together.at(step) / alone.at(step) - 1);
      require(difference <= kLossTolerance, "At step ", step + 1, " the loss is ", together[step], " with ", count,
              " workers, but ", alone[step], " with one.");
      largest = std::max(largest, difference);
    }
    const std::string course = concat("from ", decimal(together.front(), 2), " to ", decimal(together.back(), 2));
    require(together.back() < (1 - kLeastFall) * together.front(), "The loss did not fall: it went ", course, ".");
    return concat("the loss fell ", course, ", within ", decimal(100 * largest, 2), "% of one worker's");
  });
}

}  // namespace blockdraft::doctor
