#include "drafter/io/layout.h"

#include "binding.h"

namespace blockdraft::binding {
namespace {

/// A drafter read from either layout into host memory. Of the target it needs only the config.
struct StoredDrafter {
  StoredDrafter(const Path& folder, const Path& target_folder)
      : target(TargetConfig::read(target_folder)),
        config(read_drafter_config(folder, target)),
        weights(allocate_buckets(config, at::kBFloat16)) {
    read_drafter_weights(folder, config, weights);
  }

  TargetConfig target;
  DrafterConfig config;
  Buckets weights;
};

}  // namespace

void bind_layout(nb::module_& module) {
  using WithoutGil = nb::call_guard<nb::gil_scoped_release>;
  nb::class_<StoredDrafter>(module, "StoredDrafter")
      .def(nb::init<const Path&, const Path&>(), nb::arg("folder"), nb::arg("target_folder"), WithoutGil())
      .def_prop_ro("settings", [](const StoredDrafter& self) { return to_python(served_settings(self.config)); })
      .def(
          "write",
          [](const StoredDrafter& self, const Path& folder) {
            write_drafter(folder, self.config, self.target, self.weights);
          },
          nb::arg("folder"), WithoutGil());
}

}  // namespace blockdraft::binding
