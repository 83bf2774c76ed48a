// A parallel loop for the ops that are written as plain C++ on the CPU.
#pragma once

#include <cstdint>
#include <functional>

namespace blockdraft::ops {

/// Calls work(0) ... work(count - 1) on torch's CPU threads. at::parallel_for would need us to link OpenMP ourselves.
void for_each_in_parallel(int64_t count, const std::function<void(int64_t)>& work);

}  // namespace blockdraft::ops
