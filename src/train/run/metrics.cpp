#include "train/run/metrics.h"

#include "base/units.h"

namespace blockdraft {
namespace {

double busy_share(const WorkerReport& now, const WorkerReport& before) {
  const double busy = now.busy_seconds - before.busy_seconds;
  const double elapsed = busy + now.waiting_seconds - before.waiting_seconds;
  return elapsed > 0 ? std::round(100 * std::clamp(busy / elapsed, 0.0, 1.0)) / 100 : 0;
}

}  // namespace

MetricsLog::MetricsLog(Path path, int64_t step, bool repeats_evaluation) : path_(std::move(path)) {
  std::string kept;
  std::ifstream old(path_);
  for (std::string text; step > 0 && std::getline(old, text);) {
    const Json line = Json::parse(text, nullptr, /*allow_exceptions=*/false);  // a kill can tear the last one
    if (!line.is_object() || !line.value("step", Json()).is_number_integer()) continue;
    if (line["step"] > step || (line["step"] == step && repeats_evaluation && !line.contains("loss"))) continue;
    kept += text + '\n';
    count(line);
  }
  write_atomically(path_, kept);
  file_.open(path_, std::ios::app);
}

Json MetricsLog::add_step(const StepReport& report, int64_t reserved_bytes) {
  const StepFigures& figures = report.figures;
  workers_.resize(report.workers.size());
  std::vector<double> busy(workers_.size());
  std::ranges::transform(report.workers, workers_, busy.begin(), busy_share);
  workers_ = report.workers;
  Json line{{"step", report.step},
            {"loss", figures.skipped ? Json() : Json(figures.loss)},
            {"accuracy", figures.accuracy},
            {"gradient_norm", figures.skipped ? Json() : Json(figures.gradient_norm)},
            {"learning_rate", report.learning_rate},
            {"tokens", tokens_ + figures.tokens},
            {"seconds", seconds_ + report.seconds},
            {"tokens_per_second", static_cast<double>(figures.tokens) / report.seconds},
            {"reserved_gib", in_gib(reserved_bytes)},
            {"busy", busy}};
  if (figures.skipped) line["skipped"] = true;
  return append(std::move(line));
}

Json MetricsLog::add_evaluation(int64_t step, const EvalResult& result) {
  const bool held_out = result.held_out.rounds() > 0;
  const RoundCounts& counts = result.counts();
  Json line{{"step", step},
            {"acceptance_length", counts.acceptance_length()},
            {"acceptance_by_position", counts.acceptance_by_position()},
            {"rounds", counts.rounds()},
            {"held_out", held_out}};
  if (result.training.rounds() > 0) line["training_acceptance_length"] = result.training.acceptance_length();
  return append(std::move(line));
}

Json MetricsLog::totals() const {
  return {{"tokens", tokens_},
          {"seconds", seconds_},
          {"skipped_steps", skipped_steps_},
          {"initial_acceptance_length", initial_acceptance_length_}};
}

Json MetricsLog::append(Json line) {
  file_ << line.dump() + '\n' << std::flush;
  require(file_.good(), "Cannot write ", path_.string(), ". If the disk is full, free space and run again to resume.");
  count(line);
  return line;
}

void MetricsLog::count(const Json& line) {
  tokens_ = line.value("tokens", tokens_);
  seconds_ = line.value("seconds", seconds_);
  skipped_steps_ += line.contains("skipped") ? 1 : 0;
  if (!line.contains("loss")) evaluations_.emplace_back(line)["tokens"] = tokens_;
  if (line["step"] == 0) initial_acceptance_length_ = line.value("acceptance_length", Json());
}

}  // namespace blockdraft
