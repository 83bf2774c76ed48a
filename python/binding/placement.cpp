#include "train/plan/placement.h"

#include "binding.h"

namespace blockdraft::binding {

void bind_placement(nb::module_& module) {
  module.def(
      "stage_devices",
      [](const std::string& name) {
        std::vector<std::string> names;
        std::ranges::transform(parse_stages(name, parse_device), std::back_inserter(names), &at::Device::str);
        return names;
      },
      nb::arg("name"), "The devices in a name such as cuda:0+cuda:1.");
  module.def(
      "writer_devices",
      [](const Path& target, const std::string& precision, const std::optional<std::string>& gpus) {
        const Machine machine = gpus ? Machine(*gpus) : Machine();
        const ops::Precision parsed = ops::parse_precision(precision, machine.gpus() > 0 ? at::kCUDA : at::kCPU);
        std::vector<std::string> names;
        std::ranges::transform(writer_placement(TargetConfig::read(target), parsed, machine), std::back_inserter(names),
                               name_of_stages);
        return names;
      },
      nb::arg("target_folder"), nb::arg("precision"), nb::arg("gpus") = nb::none());
}

}  // namespace blockdraft::binding
