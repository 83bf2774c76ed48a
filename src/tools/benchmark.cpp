#include "tools/benchmark.h"

#include <ATen/ops/randn.h>

#include "base/transfer.h"
#include "base/units.h"

namespace blockdraft {
namespace {

constexpr int64_t kBatchesOfRows = 64;
constexpr double kShortestMixedRow = 64;
constexpr int64_t kProductsPerRound = 32;
constexpr std::array<int64_t, 3> kCeilingProduct{4096, 5120, 34816};  // the largest of Qwen3.6-27B

/// Mixed lengths are spread evenly on a log scale, and the first quarter of such a row is its prompt.
Dataset random_rows(const Recipe& recipe, bool mixed_lengths) {
  const int64_t capacity = recipe.settings.batch_tokens;
  Random random(recipe.settings.seed, Purpose::kBenchmark);
  std::vector<Row> rows;
  for (int64_t tokens = 0; tokens < kBatchesOfRows * capacity; tokens += std::ssize(rows.back().tokens)) {
    const double share = std::pow(std::min(kShortestMixedRow / static_cast<double>(capacity), 1.0), random.uniform());
    const int64_t length = mixed_lengths ? std::llround(share * static_cast<double>(capacity)) : capacity;
    Row& row = rows.emplace_back(std::vector<int32_t>(length), std::vector<uint8_t>(mixed_lengths ? length / 4 : 0));
    for (int32_t& token : row.tokens) token = static_cast<int32_t>(random.below(recipe.target.vocabulary));
    row.trained.resize(length, 1);
  }
  return {TokenRows::copy_of(rows, recipe.target.vocabulary), {.batch_tokens = capacity, .anchors = recipe.anchors()}};
}

Plan plan_for(Recipe recipe, bool with_target) {
  if (!with_target) {  // a target of no layers
    std::ranges::fill(recipe.drafter.taps, -1);
    recipe.target.layers = 0;
  }
  Plan plan = make_plan(recipe, Machine());
  plan.require_fit();
  return plan;
}

double sustained_flops(const ops::Backend& backend, const Tensor& x, const ops::Linear& layer, double seconds) {
  const ops::Activation input(x, layer.scales.defined() ? ops::quantise(backend, x) : ops::Operand{});
  ops::linear(backend, input, layer);
  synchronize_device(backend.device());
  const double started = now_seconds();
  double products = 0;
  while (now_seconds() - started < seconds) {
    for (int64_t i = 0; i < kProductsPerRound; ++i) ops::linear(backend, input, layer);
    synchronize_device(backend.device());
    products += kProductsPerRound;
  }
  return products * 2 * static_cast<double>(x.size(0) * layer.weight.numel()) / (now_seconds() - started);
}

}  // namespace

Benchmark::Benchmark(Recipe recipe, const BenchmarkOptions& options)
    : recipe_(std::move(recipe)),
      options_(options),
      plan_(plan_for(recipe_, options.with_target)),
      models_(recipe_, plan_) {
  models_.draw_at_random(options.with_target);
}

Json Benchmark::run(int64_t steps, bool take_turns, const std::function<void()>& on_ready) {
  recipe_.settings.steps = steps;
  recipe_.fit_to_epoch(1);
  recipe_.settings.validate();
  models_.truncate();
  const Dataset data = random_rows(recipe_, options_.mixed_lengths);
  const PipelineInputs assignment{.recipe = recipe_,
                              .plan = plan_,
                              .data = data,
                              .exam = Exam(),
                              .targets = models_.target_seats(),
                              .drafters = models_.drafter_seats(),
                              .take_turns = take_turns};
  double started = 0;
  double seconds = 0;
  int64_t tokens = 0;
  Json losses;
  const auto start = [&] {
    const ops::Backend& backend = *assignment.drafters[0].backend;
    require(backend.device().is_cpu() || backend.all_fused() || recipe_.settings.kernels == "twins",
            "An op has no kernel for this workload, and a benchmark does not time a fallback: ", models_.paths().dump(),
            ". To time plain ATen, use --kernels twins.");
    on_ready();
    started = now_seconds();
  };
  const auto count = [&](const StepReport& report) {
    require(!report.figures.skipped, "Step ", report.step, " was not finite, so its time would mean nothing.");
    seconds = now_seconds() - started;
    tokens += report.figures.tokens;
    losses.push_back(report.figures.loss);
  };
  const PipelineResult outcome = run_pipeline(assignment, {.on_ready = start, .on_step = count});

  const Flops target = options_.with_target ? target_flops(recipe_) : Flops();
  const Flops drafter = drafter_flops(recipe_);
  const auto micro_batches = static_cast<double>(recipe_.accumulate());
  Json busy_ms;
  for (const WorkerReport& worker : outcome.workers) {
    busy_ms.push_back({{"role", worker.role_name()}, {"ms", 1e3 * worker.busy_seconds / static_cast<double>(steps)}});
  }
  return {{"tokens_per_second", static_cast<double>(tokens) / seconds},
          {"step_ms", 1e3 * seconds / static_cast<double>(steps)},
          {"peak_gib", in_gib(models_.memory().peak_reserved)},
          {"product_flops", micro_batches * (target.products + drafter.products)},
          {"mixing_flops", micro_batches * (target.mixing + drafter.mixing)},
          {"busy", busy_ms},
          {"losses", losses},
          {"graphs", outcome.used_graphs},
          {"shapes", outcome.shapes},
          {"kernels", models_.paths()},
          {"plan", plan_.to_json()}};
}

std::pair<double, double> Benchmark::ceilings(double seconds) const {
  const ops::Backend& backend = *models_.drafter_seats()[0].backend;
  const c10::DeviceGuard guard(backend.device());
  const auto [rows, depth, columns] = kCeilingProduct;
  const Tensor x = at::randn({rows, depth}, backend.tensor_options());
  const ops::Linear wide{at::randn({columns, depth}, x.options()).mul_(0.02)};
  const double wide_rate = sustained_flops(backend, x, wide, seconds);
  const ops::Linear narrow = ops::in_precision(backend, wide);
  return {narrow.scales.defined() ? sustained_flops(backend, x, narrow, seconds) : wide_rate, wide_rate};
}

}  // namespace blockdraft
