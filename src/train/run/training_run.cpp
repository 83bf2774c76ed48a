#include "train/run/training_run.h"

#include <numeric>

#include "base/checksum.h"
#include "base/units.h"
#include "drafter/io/layout.h"
#include "train/run/metrics.h"
#include "train/run/devices.h"

namespace blockdraft {
namespace {

constexpr double kLeastAgreement = 0.85;
constexpr double kMostLooping = 0.1;
constexpr int64_t kEvalTokensOnCpu = 4096;
constexpr int64_t kRowsSearched = 20000;

/// A run keeps the defaults that it began with, also on another kind of device or under another version.
Recipe resumed_recipe(TrainSettings settings, const Json& record) {
  if (record.contains("identity")) {
    if (!settings.precision) settings.precision = record["identity"].value("precision", "");
    if (!settings.weighting) settings.weighting = record["identity"].value("weighting", "");
  }
  TargetConfig target = TargetConfig::read(settings.target);
  return {std::move(settings), std::move(target)};
}

/// Chunk sizes decide the order of sums, so a run keeps those that it had while they fit.
Plan resumed_plan(const Recipe& recipe, const Json& record, int64_t processes) {
  const Machine machine;
  Recipe as_before = recipe;
  if (record.contains("chunk_anchors")) {
    as_before.settings.chunk_anchors = recipe.settings.chunk_anchors.value_or(record["chunk_anchors"]);
    as_before.settings.head_rows = recipe.settings.head_rows.value_or(record["head_rows"]);
  }
  Plan plan = make_plan(as_before, machine, processes);
  return plan.fits() ? plan : make_plan(recipe, machine, processes);
}

void write_down(const Plan& plan, TrainSettings& settings) {
  settings.precision = ops::name_of(plan.precision);
  settings.chunk_anchors = plan.chunk_anchors;
  settings.head_rows = plan.head_rows;
}

/// Listing a folder also refreshes what a network file system remembers of it.
bool holds_anything(const Path& folder) {
  std::error_code absent;
  return std::filesystem::directory_iterator(folder, absent) != std::filesystem::directory_iterator();
}

/// How many of `prompts` begin one of the first rows, up to its first trained token.
int64_t count_trained_on(const TokenRows& rows, const TokenLists& prompts) {
  if (prompts.empty()) return 0;
  const int64_t longest = std::ssize(std::ranges::max(prompts, {}, std::ranges::size));
  std::unordered_set<uint64_t> trained;
  for (int64_t row = 0; row < std::min(rows.size(), kRowsSearched); ++row) {
    trained.insert(hash_tokens(rows.read(row, longest + 1).prompt()));
  }
  return std::ranges::count_if(prompts, [&](const auto& prompt) { return trained.contains(hash_tokens(prompt)); });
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

}  // namespace

/// One call of `run`.
class Trainer::Session {
 public:
  Session(Trainer& trainer, TrainingData given, const Observer& observer)
      : cluster_(trainer.cluster_),
        folder_(trainer.folder_),
        recipe_(trainer.recipe_),
        settings_(recipe_.settings),
        plan_(trainer.plan_),
        observer_(cluster_.leads() ? observer : Observer{.should_stop = observer.should_stop}),
        eval_prompts_(std::ssize(given.eval_prompts)),
        leaked_prompts_(count_trained_on(given.rows, given.eval_prompts)),
        data_(std::move(given.rows), {.batch_tokens = settings_.batch_tokens,
                                      .anchors = recipe_.anchors(),
                                      .held_out_fraction = given.eval_prompts.empty() ? settings_.held_out : 0,
                                      .max_held_out = settings_.eval_prompts,
                                      .seed = static_cast<uint64_t>(settings_.seed)}),
        questions_(std::move(given.eval_prompts), data_, std::move(given.replies), settings_.batch_tokens),
        models_(recipe_, plan_) {
    recipe_.fit_to_epoch(data_.size());
    if (questions_.settings.stop_tokens.empty()) questions_.settings.stop_tokens = recipe_.target.stop_tokens;
  }

  Json run() {
    const Json fingerprints = cluster_.gather(data_.fingerprint());
    require(std::ranges::count(fingerprints, fingerprints[0]) == cluster_.size,
            "The processes of this run hold different data. Write it once with `blockdraft regenerate` or `blockdraft "
            "prepare`, and give all of them that folder.");
    const Json start = cluster_.gather(cluster_.leads() ? lead_start() : follow_start())[0];
    require(cluster_.leads() || holds_anything(folder_.path()), "Process ", cluster_.rank, " cannot see ",
            folder_.path().string(), ". Every machine must reach the same --out, or no checkpoint would be complete.");
    const Json& choices = start["choices"];
    if (!choices.empty()) models_.adopt(choices[cluster_.rank % choices.size()]);
    models_.truncate();
    const Exam exam(questions_.join(start["replies"], settings_.batch_tokens), training_sample(data_),
                    settings_.batch_tokens, recipe_.drafter.drafts() + 1);
    begin_summary(start, exam);

    const PipelineResult outcome = run_pipeline({.recipe = recipe_,
                                          .plan = plan_,
                                          .data = data_,
                                          .exam = exam,
                                          .targets = models_.target_seats(),
                                          .drafters = models_.drafter_seats(),
                                          .cluster = cluster_,
                                          .checkpoints = &folder_.checkpoints(),
                                          .resumed_from = start["resumed_from"],
                                          .last_exam = start["last_exam"],
                                          .feature_cache = feature_cache_.get()},
                                         {.on_ready = std::bind_front(&Session::on_ready, this),
                                          .on_step = std::bind_front(&Session::on_step, this),
                                          .on_exam = std::bind_front(&Session::on_exam, this),
                                          .should_stop = observer_.should_stop});
    finish(outcome);
    return cluster_.gather(summary_)[0];
  }

 private:
  /// Decides where all processes start, and what they evaluate on.
  Json lead_start() {
    const Json identity = this->identity();
    folder_.require_same(identity);
    const int64_t resumed_from = folder_.checkpoints().recover(observer_.warn);
    const bool inspected = folder_.record().contains("replies");
    load(/*whole=*/!inspected);
    if (!inspected) {
      const Target& target = models_.first_target();
      const c10::DeviceGuard guard(target.backend()->device());
      const bool frugal = target.backend()->device().is_cpu() && eval_prompts_ == 0;
      const int64_t eval_tokens = settings_.eval_tokens.value_or(frugal ? kEvalTokensOnCpu : INT64_MAX);
      folder_.remember({{"identity", identity},
                        {"agreement", agreement(target, training_sample(data_), recipe_.drafter.taps)},
                        {"replies", questions_.answer(target, eval_tokens, observer_.progress)},
                        {"choices", Json::array()}});
    }
    metrics_.emplace(folder_.metrics(), resumed_from, /*repeats_exam=*/resumed_from == settings_.steps);
    Json start = folder_.record();
    start["resumed_from"] = resumed_from;
    start["last_exam"] = metrics_->last_exam();
    return start;
  }

  Json follow_start() {
    load(/*whole=*/false);
    return {};
  }

  void load(bool whole) {
    if (settings_.cache_features != "none") {
      const std::array shape{data_.size(), settings_.batch_tokens, recipe_.readout_width()};
      const at::ScalarType dtype = ops::dtype_of(plan_.precision);
      observer_.warn(concat("--cache-features keeps ", gibibytes(c10::multiply_integers(shape) * elementSize(dtype)),
                            settings_.cache_features == "disk" ? " on disk" : " in memory", " until the run ends."));
      feature_cache_ = std::make_unique<FeatureCache>(
          shape, dtype, settings_.cache_features == "disk" ? std::optional(folder_.path()) : std::nullopt);
    }
    models_.load(whole, observer_.progress);
  }

  /// An object stands for content, and anything else for a flag's value.
  Json identity() const {
    Json identity = settings_.identity();
    const std::string config = read_json(Path(settings_.target) / "config.json").dump();
    identity["target"] = {{"weights", model_fingerprint(settings_.target)},
                          {"config", concat(std::hex, checksum(config))}};
    identity["init"] = {{"weights", settings_.init ? model_fingerprint(*settings_.init) : ""}};
    identity["data"] = {{"rows", concat(std::hex, data_.fingerprint())}};
    identity["eval_data"] = {{"prompts", data_.held_out().empty() ? questions_.fingerprint() : ""}};
    return identity;
  }

  void begin_summary(const Json& start, const Exam& exam) {
    const Dataset::Counts& counts = data_.counts();
    summary_ = {{"format_version", RunFolder::kFormatVersion},
                {"finished", false},
                {"resumed_from", start["resumed_from"]},
                {"settings", settings_.to_json()},
                {"plan", plan_.to_json()},
                {"agreement", start["agreement"]},
                {"acceptance_length", nullptr},
                {"drafter", nullptr},
                {"data",
                 {{"rows", counts.rows},
                  {"tokens", counts.tokens},
                  {"cut_rows", counts.cut_rows},
                  {"micro_batches", data_.size()},
                  {"held_out_prompts", start["replies"].size()}}}};
    if (exam.held_out_batches() > 0) {
      summary_["lookup_acceptance_length"] = exam.lookup_acceptance_length();
      summary_["looping_share"] = exam.looping_share();
    }
    warn_of_data(start["agreement"], exam);
    if (cluster_.leads() && start["resumed_from"] == 0) warn_of_disk();
  }

  void warn_of_disk() const {
    const std::vector<int64_t> buckets = bucket_sizes(recipe_.drafter);
    const int64_t each = std::reduce(buckets.begin(), buckets.end()) * kStateBytesPerParameter;
    const auto available = static_cast<int64_t>(std::filesystem::space(folder_.path()).available);
    if (available >= each * (settings_.keep_checkpoints + 1)) return;
    observer_.warn(concat("A checkpoint takes ", gibibytes(each), ", and ", settings_.keep_checkpoints + 1,
                          " can exist at once, but the disk has ", gibibytes(available),
                          " free. See --keep-checkpoints."));
  }

  void warn_of_data(double agreement, const Exam& exam) const {
    const Dataset::Counts& counts = data_.counts();
    if (const int64_t dropped = eval_prompts_ - std::ssize(questions_.prompts); dropped > 0) {
      observer_.warn(concat(dropped, " prompts of --eval-data are left out, as they leave no room in --batch-tokens."));
    }
    if (leaked_prompts_ > 0) {
      observer_.warn(concat(leaked_prompts_, " of the ", eval_prompts_,
                            " prompts of --eval-data are in the training data too, which flatters the drafter."));
    }
    if (counts.cut_rows > 0) {
      observer_.warn(concat(counts.cut_rows, " of ", counts.rows, " rows are cut to --batch-tokens ",
                            settings_.batch_tokens, "."));
    }
    if (agreement < kLeastAgreement) {
      observer_.warn(concat("The target agrees with only ", percent(agreement),
                            " of the replies' tokens. Unless it sampled them, someone else wrote them, and the drafter "
                            "will accept less than it could: use --no-keep-replies, or `blockdraft regenerate`."));
    }
    if (exam.held_out_batches() == 0) {
      observer_.warn(
          "No prompt is held out, so acceptance length is measured on training rows and will flatter the "
          "drafter. Use --eval-data, or a larger --held-out.");
    }
    if (exam.looping_share() > kMostLooping) {
      observer_.warn(
          concat(percent(exam.looping_share()), " of the held-out replies end in a loop, which flatters any drafter."));
    }
  }

  void on_ready() {
    models_.freeze();
    const Json choices = cluster_.gather(models_.choices());
    if (!cluster_.leads()) return;
    folder_.remember({{"choices", choices}, {"chunk_anchors", plan_.chunk_anchors}, {"head_rows", plan_.head_rows}});
    summary_["kernels"] = models_.paths();
    summary_["reserved_gib_at_start"] = in_gib(models_.memory().reserved);
    write_json(folder_.summary(), summary_);
    observer_.on_start(summary_);
  }

  void on_step(const StepReport& report) {
    if (!cluster_.leads()) return;
    if (report.figures.skipped) observer_.warn(concat("Step ", report.step, " was not finite, and changed nothing."));
    observer_.on_metrics(metrics_->add_step(report, models_.memory().reserved));
  }

  void on_exam(int64_t step, const ExamResult& result) {
    if (!cluster_.leads()) return;
    Json line = metrics_->add_exam(step, result);
    observer_.on_metrics(line);
    line.erase("step");
    if (2 * leaked_prompts_ > eval_prompts_) line["held_out"] = false;
    summary_.update(line);
    summary_["sample"] = result.sample;
    const double held_out = result.held_out.acceptance_length();
    const double seen = result.seen.acceptance_length();
    if (result.held_out.rounds() > 0 && seen - 1 > 1.5 * (held_out - 1) + 0.2) {
      const char* cause = eval_prompts_ > 0 ? "either --eval-data is unlike the training data, or " : "";
      observer_.warn(concat("Acceptance length is ", decimal(seen, 2), " on training rows but ", decimal(held_out, 2),
                            " on held-out prompts: ", cause,
                            "the drafter is memorising. Use more varied data, or fewer epochs."));
    }
  }

  void finish(const PipelineResult& outcome) {
    const Json workers = cluster_.gather(describe_workers(outcome.workers, cluster_.rank));
    if (!cluster_.leads()) return;
    folder_.checkpoints().prune(settings_.keep_checkpoints);
    const bool finished = outcome.last_step == settings_.steps;
    if (finished) {
      write_drafter(folder_.drafter(), recipe_.drafter, recipe_.target, outcome.weights);
      summary_["drafter"] = folder_.drafter().string();
    }
    summary_.update(metrics_->totals());
    summary_.update({{"finished", finished},
                     {"steps", outcome.last_step},
                     {"graphs", outcome.used_graphs},
                     {"shapes", outcome.shapes},
                     {"peak_gib", in_gib(models_.memory().peak_reserved)},
                     {"bottleneck", bottleneck(outcome.workers)},
                     {"workers", Json::array()}});
    for (const Json& some : workers) summary_["workers"].insert(summary_["workers"].end(), some.begin(), some.end());
    write_json(folder_.summary(), summary_);
  }

  const Cluster& cluster_;
  RunFolder& folder_;
  Recipe& recipe_;
  const TrainSettings& settings_;
  const Plan& plan_;
  Observer observer_;

  int64_t eval_prompts_;    // given in place of held-out rows
  int64_t leaked_prompts_;  // of those, in the training data too
  Dataset data_;
  Questions questions_;
  Models models_;
  std::unique_ptr<FeatureCache> feature_cache_;
  std::optional<MetricsLog> metrics_;
  Json summary_;
};

Trainer::Trainer(TrainSettings settings, Cluster cluster)
    : cluster_(std::move(cluster)),
      folder_(settings.out),
      recipe_(resumed_recipe(std::move(settings), folder_.record())),
      plan_(resumed_plan(recipe_, folder_.record(), cluster_.size)) {
  plan_.require_fit();
  write_down(plan_, recipe_.settings);
  ops::parse_kernels(recipe_.settings.kernels);
  if (cluster_.leads()) folder_.claim();
  folder_.require_same(recipe_.settings.identity());
}

Json Trainer::run(TrainingData data, const Observer& observer) {
  return Session(*this, std::move(data), observer).run();
}

}  // namespace blockdraft
