// Runs a grid on the CPU: one block after another, each thread a fiber. A warp runs ahead for as long as barriers let
// it, and blocks take their warps in alternating order, so that a missing barrier gives a wrong answer.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <vector_types.h>

// NOLINTBEGIN(cppcoreguidelines-avoid-non-const-global-variables): CUDA's, set for the running fiber
extern uint3 threadIdx, blockIdx;
extern dim3 blockDim, gridDim;
// NOLINTEND(cppcoreguidelines-avoid-non-const-global-variables)

namespace blockdraft::emulator {

constexpr int kLanes = 32;

/// Every block starts with its shared memory full of NaN. Throws if threads deadlock or overrun that memory.
void run_grid(dim3 grid, dim3 block, int shared_bytes, const std::function<void()>& thread);

void* dynamic_shared_memory();
int lane();

/// For what would fault on a GPU.
void expect(bool condition, const char* fault);

/// `threads` = 0 means all that have not returned. The result is how many of them passed `flag`.
int sync_block(int id = 0, int threads = 0, bool flag = false);
void arrive(int id, int threads);

/// Suspends this thread until another calls `notify` with the same address.
void wait_at(const void* address);
void notify(const void* address);

/// Each lane's operands; null for lanes that take no part.
using Lanes = std::array<void*, kLanes>;
/// Waits for the lanes in `mask`, and has the last of them run `instruction` for all.
void converge(uint32_t mask, void* operands, void (*instruction)(const Lanes&));

/// The destination holds NaN until the thread waits for the copy's group. A null source gives zeros.
void start_copy(void* destination, const void* source, int bytes);
void commit_copies();
void finish_copies(int pending_groups);

}  // namespace blockdraft::emulator
