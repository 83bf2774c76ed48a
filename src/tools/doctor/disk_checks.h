// Tries the file system that runs will be written to.
#pragma once

#include "base/files.h"
#include "tools/doctor/check.h"

namespace blockdraft::doctor {

/// Each works in a folder of its own within `folder`, and removes it.
Check check_locks(const Path& folder);
Check check_disk(const Path& folder);

}  // namespace blockdraft::doctor
