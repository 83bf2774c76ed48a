// Stored drafters, and the records of the variants, for `export` and `check`.
#include "drafter/io/layout.h"

#include <nanobind/stl/map.h>
#include <nanobind/stl/pair.h>

#include "binding.h"
#include "drafter/io/ambiguities.h"
#include "drafter/io/dialects.h"
#include "drafter/variants/spec.h"
#include "drafter/variants/variant.h"
#include "target/any_family.h"

namespace blockdraft::binding {
namespace {

/// A drafter read from either layout into host memory. Of the target it needs only the config.
struct StoredDrafter {
  StoredDrafter(const Path& folder, const Path& target_folder)
      : folder(folder),
        target_folder(target_folder),
        target(read_target_info(target_folder)),
        config(read_drafter_config(folder, target)),
        weights(allocate_buckets(config, at::kBFloat16)),
        reductions(read_drafter_weights(folder, config, weights)) {}

  Path folder;
  Path target_folder;
  TargetInfo target;
  DrafterConfig config;
  Buckets weights;
  Reductions reductions;
};

void bind_variants(nb::module_& module) {
  nb::class_<VariantSpec>(module, "VariantSpec", "The facts about a variant; drafter/variants/spec.h describes each.")
      .def_ro("name", &VariantSpec::name)
      .def_ro("title", &VariantSpec::title)
      .def_ro("shifted", &VariantSpec::shifted)
      .def_ro("speculators_non_causal", &VariantSpec::speculators_non_causal)
      .def_ro("engine_method", &VariantSpec::engine_method)
      .def_ro("engines_unwrap_speculators", &VariantSpec::engines_unwrap_speculators)
      .def_ro("gguf_keys", &VariantSpec::gguf_keys)
      .def_ro("gguf_tensors", &VariantSpec::gguf_tensors);
  module.def("variant_names", variant_names);
  module.def(
      "variant_spec",
      [](const std::string& name) {
        const VariantSpec* spec = find_variant(name);
        require(spec != nullptr, "There is no kind of drafter named ", name, ".");
        return *spec;
      },
      nb::arg("name"));
}

void bind_ambiguities(nb::module_& module) {
  nb::class_<Contradiction>(module, "Contradiction", "Two spellings of one setting, with different values.")
      .def_ro("key", &Contradiction::key)
      .def_prop_ro("value", [](const Contradiction& self) { return to_python(self.value); })
      .def_ro("other_key", &Contradiction::other_key)
      .def_prop_ro("other_value", [](const Contradiction& self) { return to_python(self.other_value); });
  nb::class_<Ambiguities>(module, "Ambiguities", "What a drafter's config.json leaves open.")
      .def_ro("contradictions", &Ambiguities::contradictions)
      .def_ro("lacks_rope_theta", &Ambiguities::lacks_rope_theta)
      .def_ro("lacks_block_size", &Ambiguities::lacks_block_size)
      .def_ro("lacks_taps", &Ambiguities::lacks_taps)
      .def_ro("has_mrope_section", &Ambiguities::has_mrope_section);
}

}  // namespace

void bind_layout(nb::module_& module) {
  bind_variants(module);
  bind_ambiguities(module);
  module.attr("HIDDEN_STATE_OFFSET") = kHiddenStateOffset;
  module.def(
      "drafter_arch",
      [](const Path& folder, const Path& target_folder) {
        return std::string(read_initial_config(folder, read_target_info(target_folder)).variant->name());
      },
      nb::arg("folder"), nb::arg("target_folder"), "It reads only configs.");

  using WithoutGil = nb::call_guard<nb::gil_scoped_release>;
  nb::class_<StoredDrafter>(module, "StoredDrafter")
      .def(nb::init<const Path&, const Path&>(), nb::arg("folder"), nb::arg("target_folder"), WithoutGil())
      .def_prop_ro("settings",
                   [](const StoredDrafter& self) { return to_dict(served_settings(self.config, self.reductions)); })
      .def_prop_ro("rope_frequencies", [](const StoredDrafter& self) { return self.config.rotary().frequencies; })
      .def("ambiguities", [](const StoredDrafter& self) { return find_ambiguities(io::read_config_file(self.folder)); })
      .def(
          "write",
          [](const StoredDrafter& self, const Path& folder) {
            write_drafter(folder, self.config, self.target, self.weights, self.reductions);
          },
          nb::arg("folder"), WithoutGil(), "Writes the z-lab layout.")
      .def(
          "write_speculators",
          [](const StoredDrafter& self, const Path& folder, const std::string& target_name) {
            write_speculators_drafter(folder, self.config, self.target, Verifier::read(target_name, self.target_folder),
                                      self.weights, self.reductions);
          },
          nb::arg("folder"), nb::arg("target_name"), WithoutGil());
}

}  // namespace blockdraft::binding
