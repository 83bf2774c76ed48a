#pragma once

#include <cstdint>
#include <functional>
#include <string_view>

namespace blockdraft {

/// Told how far a long task has come, always on the thread that started it. It may throw to cancel the task.
using Progress = std::function<void(std::string_view task, int64_t done, int64_t total)>;

inline void no_progress(std::string_view /*task*/, int64_t /*done*/, int64_t /*total*/) {}

}  // namespace blockdraft
