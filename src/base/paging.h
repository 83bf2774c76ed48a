#pragma once

#include "base/files.h"

namespace blockdraft {

/// Brings parts of mapped files into memory on several threads, which is faster than faulting page after page.
void page_in(std::span<const Bytes> parts);

}  // namespace blockdraft
