#include "target/target.h"

#include <ATen/ops/tensor.h>
#include <nanobind/ndarray.h>

#include "binding.h"

namespace blockdraft::binding {
namespace {

nb::object describe(const TargetConfig& config) {
  return to_python({{"family", config.family},
                    {"vocabulary", config.vocabulary},
                    {"hidden", config.hidden},
                    {"layers", config.layers},
                    {"max_positions", config.max_positions},
                    {"stop_tokens", config.stop_tokens},
                    {"named_tokens", config.named_tokens}});
}

std::shared_ptr<Target> load(const Path& folder, const ops::SharedBackend& backend, std::optional<int64_t> layers,
                             nb::handle progress) {
  const Progress report = progress.is_none() ? no_progress : to_progress(progress);
  const nb::gil_scoped_release release;
  return std::make_shared<Target>(Target::load(folder, backend, layers, report));
}

nb::object to_numpy(const Tensor& matrix) {
  if (!matrix.defined()) return nb::none();
  const Tensor values = matrix.to(at::kCPU, at::kFloat).contiguous();
  using Array = nb::ndarray<nb::numpy, float>;
  const Array view(values.data_ptr(), {static_cast<size_t>(values.size(0)), static_cast<size_t>(values.size(1))});
  return nb::cast(view, nb::rv_policy::copy);
}

/// Packs `rows` into one pass. Returns taps [tokens, taps * H] and logits [tokens, V], or None in their place.
nb::tuple forward(const Target& target, const std::vector<std::vector<int32_t>>& rows, const std::vector<int64_t>& taps,
                  bool with_logits) {
  const ops::Backend& backend = *target.backend();
  const int64_t vocabulary = target.config().vocabulary;
  std::vector<int32_t> tokens;
  std::vector<int64_t> lengths;
  for (const auto& row : rows) {
    tokens.insert(tokens.end(), row.begin(), row.end());
    lengths.push_back(std::ssize(row));
  }
  require(!tokens.empty(), "The rows hold no token.");
  for (const int32_t id : tokens) {
    require(0 <= id && id < vocabulary, "The token id ", id, " is outside the target's vocabulary of ", vocabulary,
            ".");
  }
  TargetOutput output;
  Tensor logits;
  {
    const nb::gil_scoped_release release;
    output = target.forward(at::tensor(tokens).to(backend.device()), ops::packing_of(lengths, backend.device()),
                            {.taps = taps, .final_hidden = with_logits});
    if (with_logits) logits = ops::linear(backend, output.final_hidden, target.vocabulary().head);
  }
  return nb::make_tuple(to_numpy(output.taps), to_numpy(logits));
}

}  // namespace

void bind_target(nb::module_& module) {
  module.def("target_config", [](const Path& folder) { return describe(TargetConfig::read(folder)); });
  nb::class_<Target>(module, "Target")
      .def(nb::new_(&load), nb::arg("folder"), nb::arg("backend"), nb::arg("layers") = nb::none(),
           nb::arg("progress") = nb::none())
      .def_prop_ro("config", [](const Target& target) { return describe(target.config()); })
      .def("forward", &forward, nb::arg("rows"), nb::arg("taps") = std::vector<int64_t>{}, nb::arg("logits") = true);
}

}  // namespace blockdraft::binding
