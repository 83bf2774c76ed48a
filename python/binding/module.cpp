#include "binding.h"
#include "ops/architectures.h"
#include "ops/backend.h"

namespace blockdraft::binding {

Json to_json(nb::handle value) {
  return Json::parse(nb::cast<std::string>(nb::module_::import_("json").attr("dumps")(value)));
}

nb::any to_python(const Json& value) {
  const std::string text = value.dump(-1, ' ', false, Json::error_handler_t::replace);
  return nb::borrow<nb::any>(nb::module_::import_("json").attr("loads")(text));
}

Dict to_dict(const Json& object) { return nb::cast<nb::dict>(to_python(object.is_null() ? Json::object() : object)); }

void raise_interrupt() {
  const nb::gil_scoped_acquire gil;
  if (PyErr_CheckSignals() != 0) throw nb::python_error();
}

Progress to_progress(nb::handle callback) {
  return [callback](std::string_view task, int64_t done, int64_t total) {
    const nb::gil_scoped_acquire gil;
    raise_interrupt();
    callback(std::string(task), done, total);
  };
}

namespace {

void raise_user_error(const std::exception_ptr& error, void* /*payload*/) {
  std::string cause;
  try {
    std::rethrow_exception(error);
  } catch (const UserError& mistake) {
    cause = mistake.what();
  } catch (const std::filesystem::filesystem_error& failure) {
    cause = failure.what();
  } catch (const c10::OutOfMemoryError& failure) {
    cause = concat(failure.what_without_backtrace(), "\nStop what else uses that GPU, or use smaller batches.");
  }
  const nb::object message = nb::bytes(cause.c_str()).attr("decode")("utf-8", "replace");
  PyErr_SetObject(nb::module_::import_("blockdraft.errors").attr("UserError").ptr(), message.ptr());
}

void bind_backend(nb::module_& module) {
  nb::class_<ops::Backend>(module, "Backend")
      .def(nb::new_([](const std::string& device_name, const std::string& precision, const std::string& kernels,
                       const std::optional<Path>& cache_folder) {
             const at::Device device = parse_device(device_name);
             return std::make_shared<ops::Backend>(
                 device, ops::BackendOptions{ops::parse_precision(precision, device), ops::parse_kernels(kernels),
                                             cache_folder});
           }),
           nb::arg("device"), nb::arg("precision"), nb::arg("kernels"), nb::arg("cache_folder").none(),
           "An empty device or precision stands for the default.")
      .def(
          "paths", [](const ops::Backend& backend) { return to_dict(backend.paths()); },
          "The implementation that each op has used so far.");
  module.def("gpu_count", gpu_count);
  module.def("built_architectures", ops::built_architectures);
}

}  // namespace
}  // namespace blockdraft::binding

NB_MODULE(_engine, module) {
  using namespace blockdraft::binding;
  nb::register_exception_translator(raise_user_error);
  bind_backend(module);
  bind_target(module);
  bind_decode(module);
  bind_placement(module);
  bind_layout(module);
  bind_rows(module);
  bind_train(module);
  bind_tools(module);
}
