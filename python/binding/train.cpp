#include "data/row_trees.h"
#include "rows.h"
#include "server_client.h"
#include "train/plan/reply_estimate.h"
#include "train/run/described_plan.h"
#include "train/run/run_start.h"
#include "train/run/saved_drafter.h"
#include "train/run/training_run.h"

namespace blockdraft::binding {
namespace {

/// Calls a method of `owner`, which must outlive it, from a thread that does not hold the GIL.
auto method_of(nb::handle owner, const char* name) {
  return [owner, name](const auto&... values) {
    const nb::gil_scoped_acquire gil;
    raise_interrupt();
    return to_json(owner.attr(name)(to_python(values)...));
  };
}

Cluster to_cluster(nb::handle cluster) {
  const auto local_size = nb::cast<int64_t>(cluster.attr("local_size"));
  return {.rank = nb::cast<int64_t>(cluster.attr("rank")),
          .size = nb::cast<int64_t>(cluster.attr("size")),
          .process_group = nb::cast<std::string>(cluster.attr("process_group")),
          .gather = method_of(cluster, "gather"),
          .local_rank = local_size > 0 ? nb::cast<int64_t>(cluster.attr("local_rank")) : 0,
          .local_size = std::max<int64_t>(local_size, 1)};
}

/// Workers are still running when this is called, so nothing may be thrown into the engine.
void report_stuck(nb::handle observer, const std::string& message) {
  const nb::gil_scoped_acquire gil;
  try {
    observer.attr("on_stuck")(to_python(message));
  } catch (nb::python_error& error) {
    error.discard_as_unraisable(observer);
  }
}

Dict train(TrainingRun& run, const nb::list& chunks, TokenLists eval_prompts, const Dict& replies, nb::handle observer,
           nb::handle on_best, const std::vector<Target*>& loaded, int64_t max_length) {
  TrainingData data{to_rows(chunks, run.config().target.vocabulary), std::move(eval_prompts),
                    to_reply_settings(replies)};
  data.max_length = max_length;
  for (Target* target : loaded) data.loaded.push_back(std::move(*target));
  const nb::object progress = observer.attr("progress");
  const Observer callbacks{.progress = to_progress(progress),
                           .warn = method_of(observer, "warn"),
                           .on_start = method_of(observer, "on_start"),
                           .on_metrics = method_of(observer, "on_metrics"),
                           .should_stop = [observer] { return method_of(observer, "should_stop")().get<bool>(); },
                           .on_stuck = [observer](const std::string& message) { report_stuck(observer, message); },
                           .on_best = method_of(on_best, "__call__")};
  return to_dict(without_gil([&] { return run.run(std::move(data), callbacks); }));
}

Dict plan(const Dict& settings, const std::optional<std::string>& gpus, int64_t longest_row, bool served) {
  const TrainSettings given = TrainSettings::from_json(to_json(settings));
  const Machine machine = gpus ? Machine(*gpus) : machine_for(given);
  return to_dict(describe_plan(given, machine, longest_row, served));
}

Dict plan_replies(const Path& target, const Dict& plan, const std::optional<std::string>& gpus, const ReplyLoad& load) {
  const Json planned = to_json(plan);
  const Machine machine = gpus ? Machine(*gpus) : machine_for(TrainSettings::from_json(planned["settings"]));
  std::vector<std::vector<at::Device>> writers;
  for (const Json& each : planned["writers"]) {
    writers.push_back(parse_stages(each, std::bind_front(&Machine::find, &machine)));
  }
  const ops::Precision precision = ops::parse_precision(planned["target_precision"], writers[0][0]);
  const ReplyEstimate estimate = estimate_replies(target, precision, machine, writers, load);
  return to_dict({{"seconds", estimate.seconds}, {"writers", estimate.writers}});
}

Dict recorded_identity(const Path& out) { return to_dict(RunFolder(out).record().value("identity", Json::object())); }

}  // namespace

void bind_train(nb::module_& module) {
  bind_feature_server(module);
  module.def("train_schema", [] { return to_python(TrainSettings::schema()); });
  module.def("least_shared_tokens", least_shared_tokens, nb::arg("batch_tokens"));
  module.def("plan", plan, nb::arg("settings"), nb::arg("gpus").none(), nb::arg("longest_row") = 0,
             nb::arg("served") = false);
  module.def(
      "plan_replies",
      [](const Path& target, const Dict& plan, const std::optional<std::string>& gpus, int64_t replies,
         int64_t prompt_tokens, int64_t reply_tokens, int64_t max_new_tokens) {
        return plan_replies(target, plan, gpus, {replies, prompt_tokens, reply_tokens, max_new_tokens});
      },
      nb::arg("target_folder"), nb::arg("plan"), nb::arg("gpus").none(), nb::arg("replies"), nb::arg("prompt_tokens"),
      nb::arg("reply_tokens"), nb::arg("max_new_tokens"));
  module.def("recorded_identity", recorded_identity, nb::arg("out"), "Empty unless a run would resume in `out`.");
  module.def("write_saved_drafter", write_saved_drafter, nb::arg("source"), nb::arg("target_folder"), nb::arg("out"),
             nb::arg("weights"), nb::call_guard<nb::gil_scoped_release>(),
             "From a run or a checkpoint. Returns warnings.");
  // The signatures are spelled out where an argument is a class of the Python package.
  nb::class_<TrainingRun>(module, "Trainer")
      .def(
          "__init__",
          [](TrainingRun* self, const Dict& settings, nb::handle cluster, nb::handle servers) {
            new (self) TrainingRun(TrainSettings::from_json(to_json(settings)), to_cluster(cluster),
                                   servers.is_none() ? nullptr : to_server_client(servers));
          },
          nb::arg("settings"), nb::arg("cluster"), nb::arg("servers").none() = nb::none(), nb::keep_alive<1, 3>(),
          nb::keep_alive<1, 4>(),
          nb::sig("def __init__(self, settings: dict[str, typing.Any], cluster: blockdraft.training.cluster.Cluster, "
                  "servers: blockdraft.feature_server.client.Client | None = None) -> None"))
      .def_prop_ro("plan", [](const TrainingRun& self) { return to_dict(self.plan().to_json()); })
      .def_prop_ro("mask_token", [](const TrainingRun& self) { return self.config().drafter.mask_token; })
      .def("set_mask_token", &TrainingRun::set_mask_token, nb::arg("token"))
      .def(
          "check_feature_servers",
          [](TrainingRun& self, const std::optional<std::vector<float>>& first_sample) {
            return to_dict(
                without_gil([&] { return self.check_feature_servers(first_sample ? Json(*first_sample) : Json()); }));
          },
          nb::arg("first_sample") = nb::none(), "Returns warnings, and a sample for the processes of other machines.")
      .def("run", train, nb::arg("chunks"), nb::arg("eval_prompts"), nb::arg("replies"), nb::arg("observer"),
           nb::arg("on_best"), nb::arg("loaded"), nb::arg("max_length"),
           "The `loaded` targets are taken over, and must not be used again.",
           nb::sig("def run(self, chunks: list[blockdraft.data.chunks.Chunk], eval_prompts: list[list[int]], "
                   "replies: dict[str, typing.Any], observer: blockdraft.training.observer.Observer, "
                   "on_best: collections.abc.Callable[[str, dict[str, typing.Any]], None], loaded: list[Target], "
                   "max_length: int) -> "
                   "dict[str, typing.Any]"))
      .def("release", &TrainingRun::release);
}

}  // namespace blockdraft::binding
