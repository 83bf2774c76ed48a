#include <nanobind/stl/pair.h>

#include "base/units.h"
#include "binding.h"
#include "tools/benchmark.h"
#include "tools/doctor/doctor.h"
#include "tools/doctor/link_checks.h"
#include "tools/doctor/training_check.h"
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

Dict describe_check(const doctor::Check& check) {
  return to_dict({{"name", check.name}, {"passed", check.passed}, {"detail", check.detail}, {"group", check.group}});
}

Dict describe_device(const std::string& name) {
  const at::Device device = parse_device(name);
  const DeviceInfo info = describe(device);
  return to_dict({{"device", device.str()},
                  {"name", info.name},
                  {"capability", info.capability},
                  {"driver", info.driver},
                  {"free_gib", in_gib(info.free_bytes)}});
}

std::vector<Dict> check_machine(const std::vector<std::string>& devices, const Path& folder,
                                const std::optional<Path>& cache_folder, const ProgressCallback& progress) {
  doctor::Options options{.folder = folder, .cache_folder = cache_folder, .progress = to_progress(progress)};
  for (const std::string& name : devices) options.devices.push_back(parse_device(name));
  std::vector<Dict> checks;
  std::ranges::transform(without_gil([&] { return doctor::check_machine(options); }), std::back_inserter(checks),
                         describe_check);
  return checks;
}

Dict check_process_exchange(const std::string& device, const std::string& process_group) {
  return describe_check(
      without_gil([&] { return doctor::check_process_exchange(parse_device(device), process_group); }));
}

Dict check_process_training(const std::string& device, int64_t rank, int64_t size, const std::string& process_group) {
  return describe_check(
      without_gil([&] { return doctor::check_training({parse_device(device)}, {rank, size, process_group}); }));
}

}  // namespace

void bind_tools(nb::module_& module) {
  module.def("describe_device", describe_device, nb::arg("name"));
  module.def("check_machine", check_machine, nb::arg("devices"), nb::arg("folder"), nb::arg("cache_folder").none(),
             nb::arg("progress"));
  module.def("check_process_exchange", check_process_exchange, nb::arg("device"), nb::arg("process_group"));
  module.def("check_process_training", check_process_training, nb::arg("device"), nb::arg("rank"), nb::arg("size"),
             nb::arg("process_group"));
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
