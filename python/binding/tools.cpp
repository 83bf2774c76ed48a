#include <nanobind/stl/pair.h>

#include "binding.h"
#include "tools/benchmark.h"
#include "tools/trace.h"
#include "tools/workloads.h"

namespace blockdraft::binding {
namespace {

void write_trace(const Target& target, const std::optional<Path>& drafter_folder, const Dict& values, const Path& out) {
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

Dict run_benchmark(Benchmark& benchmark, int64_t steps, bool take_turns, const Callback<void()>& on_ready,
                   const Callback<void(std::string)>& on_stuck) {
  const auto ready = [&] {
    const nb::gil_scoped_acquire gil;
    raise_interrupt();
    on_ready();
  };
  const auto stuck = [&](const std::string& message) {
    const nb::gil_scoped_acquire gil;
    on_stuck(message);
  };
  return to_dict(without_gil([&] { return benchmark.run(steps, take_turns, ready, stuck); }));
}

Dict workload_shape(const std::string& name) {
  const Workload workload = find_workload(name);
  return to_dict({{"hidden", workload.target.hidden},
                  {"layers", workload.target.layers},
                  {"mlp_width", workload.target.mlp_width},
                  {"batch_tokens", workload.settings.batch_tokens}});
}

}  // namespace

void bind_tools(nb::module_& module) {
  module.def("trace", write_trace, nb::arg("target"), nb::arg("drafter").none(), nb::arg("request"), nb::arg("out"));
  module.def("workload_names", workload_names);
  module.def("workload_shape", workload_shape, nb::arg("name"));
  nb::class_<Benchmark>(module, "Benchmark")
      .def(
          "__init__",
          [](Benchmark* self, const std::string& name, const Dict& settings, bool with_target, bool mixed_lengths,
             int64_t row_tokens, int64_t trained_tokens) {
            new (self) Benchmark(find_workload(name, to_json(settings)),
                                 {with_target, mixed_lengths, row_tokens, trained_tokens});
          },
          nb::arg("workload"), nb::arg("settings"), nb::arg("with_target"), nb::arg("mixed_lengths"),
          nb::arg("row_tokens") = 0, nb::arg("trained_tokens") = 0)
      .def_prop_ro("plan", [](const Benchmark& self) { return to_dict(self.plan().to_json()); })
      .def("run", run_benchmark, nb::arg("steps"), nb::arg("take_turns"), nb::arg("on_ready"), nb::arg("on_stuck"))
      .def("ceilings", &Benchmark::ceilings, nb::arg("seconds"),
           "The FLOP/s of large GEMMs in the run's precision, and without FP8.");
}

}  // namespace blockdraft::binding
