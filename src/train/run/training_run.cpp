#include "train/run/training_run.h"

#include <set>

#include "base/units.h"
#include "drafter/io/layout.h"
#include "features/cached_source.h"
#include "features/calibration.h"
#include "target/formats/quantisation.h"
#include "train/pipeline/schedule.h"
#include "train/plan/estimates.h"
#include "train/run/backends.h"
#include "train/run/best_drafter.h"
#include "train/run/exercises.h"
#include "train/run/extension.h"
#include "train/run/metrics.h"
#include "train/run/run_data.h"
#include "train/run/run_source.h"
#include "train/run/run_start.h"
#include "train/run/run_summary.h"
#include "train/run/saved_drafter.h"
#include "train/run/trained_prompts.h"
#include "train/run/warnings.h"

namespace blockdraft {
namespace {

constexpr int64_t kEvalTokensOnCpu = 4096;
constexpr size_t kMostRowsWarnedOf = 20;

ReplySettings with_stop_tokens(ReplySettings replies, const TargetInfo& target) {
  if (replies.stop_tokens.empty()) replies.stop_tokens = target.stop_tokens;
  return replies;
}

PlanInputs inputs_for(const Cluster& cluster, PlanInputs inputs) {
  inputs.processes = cluster.size;
  inputs.local_rank = cluster.local_rank;
  inputs.local_processes = cluster.local_size;
  return inputs;
}

/// Listing a folder also refreshes what a network file system remembers of it.
bool holds_anything(const Path& folder) {
  std::error_code absent;
  return std::filesystem::directory_iterator(folder, absent) != std::filesystem::directory_iterator();
}

}  // namespace

/// One call of `run`.
class TrainingRun::Session {
 public:
  Session(TrainingRun& run, TrainingData given, const Observer& observer)
      : cluster_(run.cluster_),
        folder_(run.folder_),
        settings_(run.settings_),
        config_(run.config_),
        plan_(run.plan_),
        server_findings_(run.server_findings_),
        served_rows_(read_ahead_from(run.servers_.get(), config_)),
        observer_(cluster_.leads() ? observer
                                   : Observer{.should_stop = observer.should_stop, .on_stuck = observer.on_stuck}),
        warn_anywhere_(observer.warn),
        temperature_(given.replies.sampling.temperature),
        loaded_(std::move(given.loaded)),
        given_prompts_(given.eval_prompts, given.rows),
        max_length_(given.max_length),
        prefixes_(has_no_trees() ? SharedPrefixes() : SharedPrefixes(given.rows, config_.batch_tokens)),
        limits_(plan_for_long_rows(run, given.rows.longest())),
        data_(open_data(std::move(given.rows), data_settings(/*holds_out=*/given.eval_prompts.empty()), config_,
                        folder_.record())),
        length_(resolve_length(settings_, config_, data_.size())),
        prompts_(std::move(given.eval_prompts), data_, with_stop_tokens(std::move(given.replies), config_.target),
                 config_.batch_tokens, limits_.evaluation),
        backends_(plan_, settings_),
        source_(open_source(settings_, served_rows_ != nullptr, served_rows_.get())) {
    if (served_rows_) require_servable_rows(served_rows_->client(), data_.counts().longest_row, config_.batch_tokens);
    write_back(length_, run.settings_);
    run.config_.drafter.trained_length = std::max(config_.drafter.trained_length, data_.counts().longest_row);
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
    if (!choices.empty()) backends_.adopt(choices[cluster_.rank % choices.size()]);
    source_->release_whole_target();
    if (!cluster_.leads()) exercises_.load();
    require(exercises_.missing(data_, length_.steps).empty(), "Process ", cluster_.rank,
            " cannot see the copying exercises in ", folder_.path().string(), ". Run the same command again.");
    data_.set_exercises(exercises_.take());
    backends_.reset_memory();
    const EvalData evaluation{prompts_.with_replies(start["replies"]),
                              {training_sample(data_, config_.batch_tokens), config_.batch_tokens}};
    begin_summary(start, evaluation.held_out);
    scales_ = folder_.recorded_scales(start, config_.drafter);
    length_ = as_extended(length_, start);
    best_.emplace(folder_.best());
    const double score_to_beat = cluster_.gather(cluster_.leads() ? recover_best() : 0.0)[0];
    Gains gains;
    for (const Json& evaluation : start["scores"]) {
      gains.add(evaluation["score"]);
      if (evaluation["step"] <= length_.extended_after) gains.evaluations_since = 0;  // --extend renews the patience
    }

    const PipelineInputs inputs{.config = config_,
                                .length = length_,
                                .plan = plan_,
                                .data = data_,
                                .evaluation = evaluation,
                                .source = *source_,
                                .targets = backends_.of_targets(),
                                .drafters = backends_.of_drafters(),
                                .cuts = backends_.cuts(),
                                .feature_scales = scales_,
                                .cluster = cluster_,
                                .checkpoints = &folder_.checkpoints(),
                                .resumed_from = start["resumed_from"],
                                .last_evaluated = start["last_evaluated"],
                                .patience = settings_.patience,
                                .gains = gains,
                                .best_states = &best_->states(),
                                .score_to_beat = score_to_beat};
    if (served_rows_) start_reading(*served_rows_, inputs, /*cached=*/settings_.cache_features != "none");
    const PipelineResult result =
        run_pipeline(inputs, {.on_ready = std::bind_front(&Session::on_ready, this),
                              .on_step = std::bind_front(&Session::on_step, this),
                              .on_evaluation = std::bind_front(&Session::on_evaluation, this),
                              .on_row_left_out = std::bind_front(&Session::on_row_left_out, this),
                              .should_stop = std::bind_front(&Session::on_poll, this),
                              .on_stuck = observer_.on_stuck,
                              .on_warning = warn_anywhere_});
    finish(result);
    return cluster_.gather(summary_)[0];
  }

 private:
  bool has_no_trees() const {
    return folder_.record().contains("identity") &&
           RowLimits::recorded(folder_.record(), config_.batch_tokens).tree == 0;
  }

  /// Plans again if the data has trees, or rows longer than a micro-batch.
  RowLimits plan_for_long_rows(TrainingRun& run, int64_t longest) const {
    const std::unique_ptr<FeatureSource> source = open_source(settings_, served_rows_ != nullptr);
    const Machine machine = machine_for(settings_);
    const RowLimits limits = folder_.record().contains("identity")
                                 ? RowLimits::recorded(folder_.record(), config_.batch_tokens)
                                 : RowLimits::fitting(inputs_for(cluster_, {settings_, config_, *source, machine}),
                                                      cluster_, longest, prefixes_, max_length_);
    if (const int64_t held = std::max({std::min(longest, limits.training), limits.evaluation, limits.tree});
        held > config_.batch_tokens) {
      run.config_.long_row = held;
      run.plan_ = make_plan(inputs_for(cluster_, {settings_, config_, *source, machine}));
      plan_.require_fit();
    }
    return limits;
  }

  DatasetSettings data_settings(bool holds_out) const {
    DatasetSettings wanted = dataset_settings(config_, limits_.training);
    wanted.trees = prefixes_.trees(std::min(limits_.tree, limits_.training));
    wanted.held_out_fraction = holds_out ? settings_.held_out : 0;
    wanted.max_held_out = settings_.eval_prompts;
    return wanted;
  }

  /// Decides where all processes start, and what they evaluate on.
  Json lead_start() {
    const Json identity = this->identity();
    const bool answered = folder_.record().contains("replies");
    const int64_t resumed_from =
        answered ? resume_run(folder_, config_, length_, data_, identity, settings_.extend, observer_.warn)
                 : begin_run(folder_, config_, settings_.extend, observer_.warn);
    answered ? exercises_.load() : exercises_.clear();
    const std::vector<int64_t> unwritten = exercises_.missing(data_, length_.steps);
    load(/*whole_target=*/!answered || !unwritten.empty());
    const ReplyGenerator generate = std::bind_front(&FeatureSource::generate, source_.get());
    if (!answered) {
      const bool frugal = plan_.target_devices[0].is_cpu() && given_prompts_.count == 0;
      const int64_t eval_tokens = settings_.eval_tokens.value_or(frugal ? kEvalTokensOnCpu : INT64_MAX);
      const Calibration calibration =
          calibrate(*source_, training_sample(data_, config_.batch_tokens), config_.drafter.taps);
      const FeatureScales scales =
          settings_.scale_features ? FeatureScales::equalising(calibration.mean_squares) : FeatureScales();
      folder_.remember({{"identity", identity},
                        {"row_limits", limits_.to_json()},
                        {"agreement", calibration.agreement ? Json(*calibration.agreement) : Json()},
                        {"feature_exponents", scales.exponents()},
                        {"replies", prompts_.answer(generate, eval_tokens, observer_.progress)},
                        {"choices", Json::array()}});
    }
    if (!server_findings_.is_null()) folder_.remember({{"feature_server", server_findings_}});
    exercises_.write(unwritten, generate, observer_.progress);
    folder_.remember({{"drafter", zlab_config(config_.drafter, config_.target)}});
    if (!folder_.record().contains("split")) {
      Json split = data_.split().to_json();
      split["data"] = identity["data"]["rows"];
      folder_.remember({{"split", split}});
    }
    trained_prompts_.emplace(folder_.path(), data_, config_.accumulate, as_extended(length_, folder_.record()),
                             resumed_from);
    metrics_.emplace(folder_.metrics(), resumed_from, /*repeats_evaluation=*/resumed_from == length_.steps);
    Json start = folder_.record();
    start["resumed_from"] = resumed_from;
    start["last_evaluated"] = metrics_->last_evaluated();
    start["scores"] = Json::array();
    for (const Json& line : metrics_->evaluations()) {
      start["scores"].push_back({{"step", line["step"]}, {"score", line.value("acceptance_length", 0.0)}});
    }
    return start;
  }

  /// Finishes what a killed run left of a better drafter. Returns the score that RUN/best then has.
  double recover_best() {
    for (const Json& evaluation : metrics_->evaluations()) best_->expect(evaluation);
    try {
      update_best();
    } catch (const UserError& error) {
      observer_.warn(concat(folder_.best().string(), " stays as it was: ", error.what()));
    }
    best_->clear_states();
    return best_->score();
  }

  void update_best() {
    best_->update([&](const Json& evaluation, const Path& folder) {
      write_drafter(folder, config_.drafter, config_.target, saved_weights(best_->states(), evaluation["step"]));
      Json figures = summary_;
      figures.erase("training_acceptance_length");
      figures.update(for_summary(evaluation));
      figures["steps"] = evaluation["step"];
      observer_.on_best(folder.string(), figures);
    });
  }

  Buckets saved_weights(const Checkpoints& checkpoints, int64_t step) const {
    return read_saved_weights(checkpoints, step, config_.drafter, scales_, config_.optimizer.local_sgd());
  }

  Json for_summary(Json evaluation) const {
    evaluation.erase("step");
    if (2 * given_prompts_.trained_on > given_prompts_.count) evaluation["held_out"] = false;
    return evaluation;
  }

  bool on_poll() {
    update_best();
    return observer_.should_stop();
  }

  Json follow_start() {
    load(/*whole_target=*/false);
    return {};
  }

  void load(bool whole_target) {
    if (settings_.cache_features != "none") source_ = cached_source(std::move(source_), make_feature_cache());
    source_->load({config_.features(), backends_.of_targets(), backends_.of_drafters(), whole_target, &loaded_,
                   config_.batch_tokens, config_.long_row, backends_.cuts()},
                  observer_.progress);
  }

  std::unique_ptr<FeatureCache> make_feature_cache() const {
    const std::array shape{data_.size(), config_.batch_tokens, config_.feature_width()};
    const at::ScalarType dtype = ops::dtype_of(plan_.precision);
    const bool on_disk = settings_.cache_features == "disk";
    observer_.warn(concat("--cache-features keeps ", gibibytes(c10::multiply_integers(shape) * elementSize(dtype)),
                          on_disk ? " on disk" : " in memory", " until the run ends."));
    return std::make_unique<FeatureCache>(shape, dtype, on_disk ? std::optional(folder_.path()) : std::nullopt);
  }

  /// An object stands for content, and anything else for a flag's value.
  Json identity() const {
    Json identity = settings_.identity();
    identity["target"] = source_->fingerprint();
    identity["max_length"] = max_length_;
    identity["init"] = {{"weights", settings_.init ? model_fingerprint(*settings_.init) : ""}};
    identity["data"] = {{"rows", concat(std::hex, data_.fingerprint())}};
    identity["eval_data"] = {{"prompts", data_.held_out().empty() ? prompts_.fingerprint() : ""}};
    return identity;
  }

  void begin_summary(const Json& start, const EvalSet& held_out) {
    summary_ = first_summary(settings_, config_, plan_, data_, start, held_out);
    if (start.contains("feature_server")) {
      summary_["feature_server"] = start["feature_server"];
      summary_["feature_server"].erase("sample");
    }
    warn(data_warnings(max_length_, data_, given_prompts_, prompts_, held_out));
    if (const auto failed = std::ranges::count(start["replies"], Json::array()); failed > 0) {
      observer_.warn(concat(failed, " held-out prompts make the target's states infinite or NaN, and are left out."));
    }
    if (!start["agreement"].is_null()) warn(agreement_warnings(config_, start["agreement"], temperature_));
    if (settings_.patience > 0 && (held_out.size() == 0 || length_.eval_every == 0)) {
      observer_.warn("--patience has no effect without held-out prompts, or with --eval-every 0.");
    }
    const int64_t drafters = cluster_.size * std::ssize(plan_.drafter_devices);
    if (cluster_.leads() && start["resumed_from"] == 0) warn(disk_warnings(config_, drafters, folder_.path()));
    if (folder_.lock_warning()) observer_.warn(*folder_.lock_warning());
  }

  void warn(const Warnings& warnings) const { std::ranges::for_each(warnings, observer_.warn); }

  void on_ready() {
    backends_.freeze();
    const Json choices = cluster_.gather(backends_.choices());
    if (!cluster_.leads()) return;
    folder_.remember({{"choices", choices}, {"chunk_anchors", plan_.chunk_anchors}, {"head_rows", plan_.head_rows}});
    summary_["kernels"] = backends_.paths();
    summary_["reserved_gib_at_start"] = in_gib(backends_.memory().reserved);
    write_json(folder_.summary(), summary_);
    observer_.on_start(summary_);
  }

  void on_step(const StepReport& report) {
    if (!cluster_.leads()) return;
    if (report.figures.skipped) observer_.warn(concat("Step ", report.step, " was not finite, and changed nothing."));
    trained_prompts_->add_step(report.step);
    observer_.on_metrics(metrics_->add_step(report, backends_.memory().reserved));
  }

  void on_row_left_out(const std::string& row) {
    if (!rows_left_out_.insert(row).second || rows_left_out_.size() > kMostRowsWarnedOf) return;
    warn_anywhere_(concat(row, " makes the target's states infinite or NaN, and is left out."));
  }

  /// With those of the other processes, and of the run before it resumed.
  void report_rows_left_out() {
    const Json everywhere = cluster_.gather(rows_left_out_);
    if (!cluster_.leads()) return;
    auto rows = folder_.record().value("rows_left_out", std::set<std::string>());
    for (const Json& some : everywhere) rows.merge(some.get<std::set<std::string>>());
    if (rows.empty()) return;
    folder_.remember({{"rows_left_out", rows}});
    summary_["rows_left_out"] = rows;
    observer_.warn(concat("Rows left out in all, as the target's states are not finite on them: ", rows.size(), ". ",
                          folder_.summary().string(), " lists them."));
  }

  void on_evaluation(int64_t step, const EvalResult& result) {
    if (!cluster_.leads()) return;
    const Json line = metrics_->add_evaluation(step, result);
    observer_.on_metrics(line);
    best_->expect(metrics_->evaluations().back());
    summary_.update(for_summary(line));
    summary_["sample"] = result.sample;
    warn(evaluation_warnings(result, given_prompts_));
  }

  void write_final_drafter(const PipelineResult& result) {
    Buckets weights = result.weights;
    if (result.last_step == length_.steps) {
      scales_.fold_into(config_.drafter, weights);
    } else {  // under local SGD the workers' weights may differ at this step
      weights = saved_weights(folder_.checkpoints(), result.last_step);
      summary_.update(for_summary(metrics_->evaluations().back()));
      summary_["out_of_patience"] = true;
      observer_.warn(concat("The run ends after step ", result.last_step, " of ", length_.steps, ", as ",
                            settings_.patience,
                            " evaluations in a row showed no gain (--patience). Its best drafter is ",
                            folder_.best().string(), ". To go on, give a larger --patience."));
    }
    write_drafter(folder_.drafter(), config_.drafter, config_.target, weights);
    summary_["drafter"] = folder_.drafter().string();
    if (summary_.contains("lookup_acceptance_length")) {
      warn(lookup_warnings(summary_["acceptance_length"], summary_["lookup_acceptance_length"]));
    }
  }

  void finish(const PipelineResult& result) {
    const Json workers = cluster_.gather(describe_workers(result.workers, cluster_.rank));
    report_rows_left_out();
    if (!cluster_.leads()) return;
    const int64_t before_decay = Schedule{.config = config_, .length = length_}.last_before_decay();
    folder_.checkpoints().prune(settings_.keep_checkpoints, before_decay);
    update_best();
    best_->clear_states();
    if (best_->score() > 0) summary_["best"] = {{"drafter", folder_.best()}, {"acceptance_length", best_->score()}};
    const bool finished = result.last_step == length_.steps || result.out_of_patience;
    if (finished) write_final_drafter(result);
    summary_.update(metrics_->totals());
    summary_.update(describe_result(result, workers));
    summary_.update({{"finished", finished}, {"peak_gib", in_gib(backends_.memory().peak_reserved)}});
    write_json(folder_.summary(), summary_);
  }

  const Cluster& cluster_;
  RunFolder& folder_;
  const TrainSettings& settings_;
  const RunConfig& config_;
  const Plan& plan_;
  const Json& server_findings_;
  std::unique_ptr<ReadAhead> served_rows_;  // if feature servers run the target
  Observer observer_;
  std::function<void(const std::string&)> warn_anywhere_;  // also in a process that does not lead

  double temperature_;  // of the replies that the target writes
  std::vector<Target> loaded_;
  GivenPrompts given_prompts_;
  int64_t max_length_;
  SharedPrefixes prefixes_;
  RowLimits limits_;
  Dataset data_;
  RunLength length_;
  HeldOutPrompts prompts_;
  Backends backends_;
  std::unique_ptr<FeatureSource> source_;
  StoredExercises exercises_{folder_.path(), config_};
  FeatureScales scales_;
  std::optional<MetricsLog> metrics_;
  std::optional<TrainedPromptsLog> trained_prompts_;
  std::optional<BestDrafter> best_;
  std::set<std::string> rows_left_out_;
  Json summary_;
};

TrainingRun::TrainingRun(TrainSettings settings, Cluster cluster, std::shared_ptr<ServerClient> servers)
    : cluster_(std::move(cluster)),
      folder_(settings.out),
      settings_(with_recorded_defaults(std::move(settings), folder_.record())),
      servers_(std::move(servers)) {
  const std::unique_ptr<FeatureSource> source = open_source(settings_, servers_ != nullptr);
  if (!servers_) Quantisation::read(settings_.target);  // so that a refusal precedes the download and the replies
  config_ = resolve(settings_, source->info());
  if (servers_) require_servable_features(*servers_, config_);
  const Machine machine = machine_for(settings_);
  plan_ = resumed_plan(inputs_for(cluster_, {settings_, config_, *source, machine}), folder_.record());
  plan_.require_fit();
  write_back(config_, settings_);
  write_back(plan_, settings_);
  ops::parse_kernels(settings_.kernels);
  if (cluster_.leads()) folder_.claim();
  folder_.require_same(settings_.identity(), {"steps", "epochs"}, settings_.extend);
}

void TrainingRun::set_mask_token(int32_t token) {
  DrafterConfig drafter = config_.drafter;
  drafter.mask_token = token;
  drafter.check_against(config_.target, "The drafter");
  config_.drafter = std::move(drafter);
  settings_.mask_token_id = token;
}

Json TrainingRun::check_feature_servers(const Json& first_sample) {
  TORCH_CHECK(servers_, "The run has no feature server");
  const Json earlier = Config(folder_.record(), "run.json").section("feature_server").get("sample", first_sample);
  const ServerFindings findings =
      check_servers(*servers_, settings_.target, config_.target, config_.features(), earlier);
  server_findings_ = record_of(findings, *servers_, config_);
  return {{"warnings", findings.warnings}, {"sample", findings.sample}};
}

Json TrainingRun::run(TrainingData data, const Observer& observer) {
  return Session(*this, std::move(data), observer).run();
}

}  // namespace blockdraft
