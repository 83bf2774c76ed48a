// What the parts of the binding share. Settings and results cross as JSON values, and token ids as lists or arrays.
// The types and argument names given here become blockdraft/_engine.pyi, which `make format` writes.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "base/json.h"
#include "base/progress.h"
#include "generate/replies.h"

namespace nb = nanobind;

namespace blockdraft::binding {

using Dict = nb::typed<nb::dict, nb::str, nb::any>;
template <class Signature>
using Callback = nb::typed<nb::callable, Signature>;
using ProgressCallback = Callback<void(std::string task, int64_t done, int64_t total)>;

Json to_json(nb::handle value);
nb::any to_python(const Json& value);
Dict to_dict(const Json& object);

/// Throws a pending KeyboardInterrupt. It takes the GIL.
void raise_interrupt();

/// The result is called without the GIL, and raises a pending KeyboardInterrupt. `callback` must outlive it.
Progress to_progress(nb::handle callback);

ReplySettings to_reply_settings(nb::handle values);

template <class Work>
auto without_gil(Work work) {
  const nb::gil_scoped_release release;
  return work();
}

void bind_target(nb::module_& module);
void bind_decode(nb::module_& module);
void bind_layout(nb::module_& module);
void bind_placement(nb::module_& module);
void bind_rows(nb::module_& module);
void bind_train(nb::module_& module);
void bind_tools(nb::module_& module);

}  // namespace blockdraft::binding
