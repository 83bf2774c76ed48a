#pragma once

#include "binding.h"
#include "data/token_rows.h"

namespace blockdraft::binding {

/// Views of the arrays and files in `chunks`, which the caller keeps alive.
TokenRows to_rows(const nb::list& chunks, int64_t vocabulary);

}  // namespace blockdraft::binding
