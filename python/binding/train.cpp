#include <nanobind/ndarray.h>

#include "binding.h"
#include "tools/benchmark.h"
#include "tools/trace.h"
#include "train/run/training_run.h"
#include "tools/workloads.h"

namespace blockdraft::binding {
namespace {

Integers to_integers(nb::handle values) {
  if (values.is_none()) return {};
  const auto array = nb::cast<nb::ndarray<nb::ro, nb::ndim<1>, nb::c_contig>>(values, /*convert=*/false);
  return {.data = array.data(),
          .size = static_cast<int64_t>(array.size()),
          .width = static_cast<int>(array.itemsize()),
          .is_signed = array.dtype().code == static_cast<uint8_t>(nb::dlpack::dtype_code::Int)};
}

/// Views of the arrays in `chunks`, which the caller keeps alive.
TokenRows to_rows(const nb::list& chunks, int64_t vocabulary) {
  std::vector<RowChunk> views;
  for (const nb::handle chunk : chunks) {
    views.push_back({.name = nb::cast<Path>(chunk["name"]),
                     .first_row = nb::cast<int64_t>(chunk["first_row"]),
                     .ids = to_integers(chunk["ids"]),
                     .id_offsets = to_integers(chunk["id_offsets"]),
                     .mask = to_integers(chunk["mask"]),
                     .mask_offsets = to_integers(chunk["mask_offsets"]),
                     .conversations = to_integers(chunk["conversations"])});
  }
  return {std::move(views), vocabulary};
}

/// Calls a method of `owner`, which must outlive it, from a thread that does not hold the GIL.
auto method_of(nb::handle owner, const char* name) {
  return [owner, name](const auto&... values) {
    const nb::gil_scoped_acquire gil;
    raise_interrupt();
    return to_json(owner.attr(name)(to_python(values)...));
  };
}

Cluster to_cluster(nb::handle cluster) {
  return {.rank = nb::cast<int64_t>(cluster.attr("rank")),
          .size = nb::cast<int64_t>(cluster.attr("size")),
          .process_group = nb::cast<std::string>(cluster.attr("process_group")),
          .gather = method_of(cluster, "gather")};
}

nb::object train(Trainer& trainer, const nb::list& chunks, TokenLists eval_prompts, nb::handle replies,
                 nb::handle watcher) {
  TrainingData data{to_rows(chunks, trainer.recipe().target.vocabulary), std::move(eval_prompts),
                    to_reply_settings(replies)};
  const nb::object progress = watcher.attr("progress");
  const Observer observer{.progress = to_progress(progress),
                          .warn = method_of(watcher, "warn"),
                          .on_start = method_of(watcher, "on_start"),
                          .on_metrics = method_of(watcher, "on_metrics"),
                          .should_stop = [watcher] { return method_of(watcher, "should_stop")().get<bool>(); }};
  return to_python(without_gil([&] { return trainer.run(std::move(data), observer); }));
}

nb::object plan(nb::handle values, const std::optional<std::string>& gpus) {
  const TrainSettings settings = TrainSettings::from_json(to_json(values));
  const Recipe recipe(settings, TargetConfig::read(settings.target));
  Json described = make_plan(recipe, gpus ? Machine(*gpus) : Machine()).to_json();
  described["settings"] = recipe.settings.to_json();
  return to_python(described);
}

void write_trace(const Target& target, const std::optional<Path>& drafter_folder, nb::handle values, const Path& out) {
  const Config asked(to_json(values), "The trace");
  TraceRequest request{.taps = asked.get<std::vector<int64_t>>("taps", {}),
                       .anchors = asked.get<std::vector<int64_t>>("anchors", {}),
                       .gradients = asked.get("gradients", false),
                       .loss = asked.get<std::string>("loss"),
                       .dpace = asked.get("dpace", false)};
  if (asked.has("chunk_anchors")) request.chunk_anchors = asked.size("chunk_anchors");
  for (const Json& row : asked.get<Json>("rows")) request.rows.push_back({row.at("input_ids"), row.at("loss_mask")});
  const nb::gil_scoped_release release;
  const auto drafter = drafter_folder ? std::optional(Drafter::load(*drafter_folder, target)) : std::nullopt;
  write_safetensors(out, trace(target, drafter ? &*drafter : nullptr, request));
}

void bind_benchmark(nb::module_& module) {
  module.def("workload_names", workload_names);
  nb::class_<Benchmark>(module, "Benchmark")
      .def("__init__",
           [](Benchmark* self, const std::string& name, nb::handle settings, bool with_target, bool mixed_lengths) {
             new (self) Benchmark(workload_recipe(name, to_json(settings)), {with_target, mixed_lengths});
           })
      .def_prop_ro("plan", [](const Benchmark& self) { return to_python(self.plan().to_json()); })
      .def(
          "run",
          [](Benchmark& self, int64_t steps, bool take_turns, nb::handle on_ready) {
            return to_python(without_gil([&] { return self.run(steps, take_turns, method_of(on_ready, "__call__")); }));
          })
      .def("ceilings", [](const Benchmark& self, double seconds) { return to_python(self.ceilings(seconds)); });
}

}  // namespace

void bind_train(nb::module_& module) {
  module.def("train_schema", [] { return to_python(TrainSettings::schema()); });
  module.def("plan", plan, nb::arg("settings"), nb::arg("gpus").none());
  module.def("trace", write_trace, nb::arg("target"), nb::arg("drafter").none(), nb::arg("request"), nb::arg("out"));
  nb::class_<Trainer>(module, "Trainer")
      .def(
          "__init__",
          [](Trainer* self, nb::handle settings, nb::handle cluster) {
            new (self) Trainer(TrainSettings::from_json(to_json(settings)), to_cluster(cluster));
          },
          nb::keep_alive<1, 3>())
      .def_prop_ro("plan", [](const Trainer& self) { return to_python(self.plan().to_json()); })
      .def("run", train)
      .def("release", &Trainer::release);
  bind_benchmark(module);
}

}  // namespace blockdraft::binding
