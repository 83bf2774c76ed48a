#include "tools/benchmark.h"

#include <ATen/ops/randn.h>

#include "base/transfer.h"
#include "base/units.h"
#include "features/noise_source.h"
#include "features/target_source.h"
#include "train/pipeline/pipeline.h"
#include "train/plan/estimates.h"
#include "train/run/run_data.h"

namespace blockdraft {
namespace {

constexpr int64_t kBatchesOfRows = 64;
constexpr double kShortestMixedRow = 64;
constexpr int64_t kGemmsPerRound = 32;
constexpr std::array<int64_t, 3> kCeilingGemm{4096, 5120, 34816};  // the largest of Qwen3.6-27B

/// Mixed lengths are spread evenly on a log scale, and the first quarter of such a row is its prompt.
Dataset random_rows(const RunConfig& config, const BenchmarkOptions& options) {
  const int64_t capacity = config.batch_tokens;
  Random random(config.seed, Purpose::kBenchmark);
  std::vector<Row> rows;
  for (int64_t tokens = 0; tokens < kBatchesOfRows * capacity; tokens += std::ssize(rows.back().tokens)) {
    const double share = std::pow(std::min(kShortestMixedRow / static_cast<double>(capacity), 1.0), random.uniform());
    int64_t length = capacity;
    int64_t prompt = 0;
    if (options.row_tokens > 0) {
      length = options.row_tokens;
      prompt = length - options.trained_tokens;
    } else if (options.mixed_lengths) {
      length = std::llround(share * static_cast<double>(capacity));
      prompt = length / 4;
    }
    Row& row = rows.emplace_back(std::vector<int32_t>(length), std::vector<uint8_t>(prompt));
    for (int32_t& token : row.tokens) token = static_cast<int32_t>(random.below(config.target.vocabulary));
    row.trained.resize(length, 1);
  }
  DatasetSettings settings = dataset_settings(config, options.row_tokens);
  settings.copy_share = 0;  // exercises change no step's cost, and would leave micro-batches underfull here
  return {TokenRows::copy_of(rows, config.target.vocabulary), settings};
}

RunConfig with_long_rows(RunConfig config, const BenchmarkOptions& options) {
  if (options.row_tokens == 0) return config;
  require(options.row_tokens > config.batch_tokens, "--row-tokens must be more than a micro-batch's ",
          config.batch_tokens, " tokens. For shorter rows, give --set batch_tokens=N.");
  require(options.trained_tokens <= options.row_tokens, "--trained-tokens must not be more than --row-tokens.");
  require(!options.mixed_lengths, "Give either --row-tokens or --mixed-lengths.");
  config.long_row = options.row_tokens;
  return config;
}

Plan fitting_plan(const PlanInputs& inputs) {
  Plan plan = make_plan(inputs);
  plan.require_fit();
  return plan;
}

double sustained_flops(const ops::Backend& backend, const Tensor& x, const ops::Linear& layer, double seconds) {
  const ops::Activation input(x, layer.format.quantised() ? ops::quantise(backend, x) : ops::Operand{});
  ops::linear(backend, input, layer);
  synchronize_device(backend.device());
  const double started = now_seconds();
  double gemms = 0;
  while (now_seconds() - started < seconds) {
    for (int64_t i = 0; i < kGemmsPerRound; ++i) ops::linear(backend, input, layer);
    synchronize_device(backend.device());
    gemms += kGemmsPerRound;
  }
  return gemms * 2 * static_cast<double>(x.size(0) * layer.weight.numel()) / (now_seconds() - started);
}

}  // namespace

Benchmark::Benchmark(const Workload& workload, const BenchmarkOptions& options)
    : settings_(workload.settings),
      options_(options),
      config_(with_long_rows(resolve(settings_, workload.target), options)),
      source_((options.with_target ? random_target_source : noise_source)(workload.target, config_.seed)),
      plan_(fitting_plan({settings_, config_, *source_, Machine()})),
      backends_(plan_, settings_) {
  std::ranges::copy(workload.warnings, std::back_inserter(plan_.warnings));
  source_->load({.spec = config_.features(),
                 .target_workers = backends_.of_targets(),
                 .drafter_workers = backends_.of_drafters(),
                 .batch_tokens = config_.batch_tokens,
                 .long_row = config_.long_row,
                 .cuts = backends_.cuts()},
                no_progress);
}

Json Benchmark::run(int64_t steps, bool take_turns, const std::function<void()>& on_ready,
                    const WorkerThreads::OnStuck& on_stuck) {
  settings_.steps = steps;
  settings_.validate();
  backends_.reset_memory();
  const Dataset data = random_rows(config_, options_);
  const EvalData no_evaluation;
  const PipelineInputs inputs{.config = config_,
                              .length = {.steps = steps},
                              .plan = plan_,
                              .data = data,
                              .evaluation = no_evaluation,
                              .source = *source_,
                              .targets = backends_.of_targets(),
                              .drafters = backends_.of_drafters(),
                              .cuts = backends_.cuts(),
                              .probes = {.take_turns = take_turns}};
  double started = 0;
  double seconds = 0;
  int64_t tokens = 0;
  Json losses;
  const auto start = [&] {
    require(backends_.all_fused() || ops::parse_kernels(settings_.kernels) == ops::Kernels::kReference,
            "An op has no kernel for this workload, and a benchmark does not time a fallback: ",
            backends_.paths().dump(), ". To time plain ATen, use --kernels reference.");
    on_ready();
    started = now_seconds();
  };
  const auto count = [&](const StepReport& report) {
    require(!report.figures.skipped, "Step ", report.step, " was not finite, so its time would mean nothing.");
    seconds = now_seconds() - started;
    tokens += report.figures.tokens;
    losses.push_back(report.figures.loss);
  };
  const PipelineResult result = run_pipeline(inputs, {.on_ready = start, .on_step = count, .on_stuck = on_stuck});

  const Flops target = target_flops(config_, *source_);
  const Flops drafter = drafter_flops(config_);
  const auto micro_batches = static_cast<double>(config_.accumulate);
  Json busy_ms;
  for (const WorkerReport& worker : result.workers) {
    busy_ms.push_back({{"role", worker.role_name()}, {"ms", 1e3 * worker.busy_seconds / static_cast<double>(steps)}});
  }
  return {{"tokens_per_second", static_cast<double>(tokens) / seconds},
          {"step_ms", 1e3 * seconds / static_cast<double>(steps)},
          {"peak_gib", in_gib(backends_.memory().peak_reserved)},
          {"product_flops", micro_batches * (target.gemm + drafter.gemm)},
          {"mixing_flops", micro_batches * (target.mixing + drafter.mixing)},
          {"busy", busy_ms},
          {"losses", losses},
          {"graphs", result.used_graphs},
          {"shapes", result.shapes},
          {"kernels", backends_.paths()},
          {"plan", plan_.to_json()}};
}

std::pair<double, double> Benchmark::ceilings(double seconds) const {
  const ops::Backend& backend = *backends_.of_drafters()[0];
  const c10::DeviceGuard guard(backend.device());
  const auto [rows, depth, columns] = kCeilingGemm;
  const Tensor x = at::randn({rows, depth}, backend.tensor_options());
  const ops::Linear dense{at::randn({columns, depth}, x.options()).mul_(0.02)};
  const double dense_rate = sustained_flops(backend, x, dense, seconds);
  const ops::Linear quantised = ops::in_precision(backend, dense);
  return {quantised.format.quantised() ? sustained_flops(backend, x, quantised, seconds) : dense_rate, dense_rate};
}

}  // namespace blockdraft
