// The emulator's fibers, barriers and asynchronous copies; scheduler.h says how they are scheduled.
#include "scheduler.h"

#include <algorithm>
#include <bit>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <link.h>
#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <stdexcept>
#include <vector>

#include "kernels/common/types.h"

// NOLINTBEGIN(cppcoreguidelines-avoid-non-const-global-variables)
uint3 threadIdx, blockIdx;
dim3 blockDim, gridDim;
// NOLINTEND(cppcoreguidelines-avoid-non-const-global-variables)

bool blockdraft::kernels::emulated() { return true; }

// swapcontext would make a system call at every switch.
extern "C" void switch_stack(void** save, void* resume);
asm(R"(
  .pushsection .text
  .hidden switch_stack
  .globl switch_stack
switch_stack:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret
  .popsection
)");

namespace blockdraft::emulator {
namespace {

constexpr int kMaxThreads = 1024;
constexpr int kMaxSharedBytes = 227 * 1024;
constexpr int kGuardBytes = 1024;
constexpr int kStackWords = 16 * 1024 + 40;  // no power of two, or all stacks would share a cache set
constexpr int kSavedRegisters = 6;
constexpr unsigned char kPoison = 0xff;  // NaN in fp32, bf16 and FP8

struct Copy {
  void* destination;
  const void* source;
  int bytes;
  int group;
};

struct Fiber {
  void* stack = nullptr;
  uint3 index{};
  int rank = 0;
  std::vector<Copy> copies;
  int committed_groups = 0;
  int flags_seen = 0;
};

struct Barrier {
  std::vector<Fiber*> waiting;
  int arrived = 0;
  int flags = 0;
};

struct Meeting {
  std::vector<Fiber*> waiting;
  uint32_t arrived = 0;
  Lanes operands{};
  void (*instruction)(const Lanes&) = nullptr;
};

struct Warp {
  uint32_t alive = 0;
  std::map<uint32_t, Meeting> meetings;  // by mask
};

struct Block {
  const std::function<void()>* body = nullptr;
  std::vector<Fiber> fibers;
  std::vector<Warp> warps;
  std::array<Barrier, 16> barriers;
  std::map<const void*, std::vector<Fiber*>> waiting_at;
  std::vector<Fiber*> ready;  // the last runs next
  Fiber* running = nullptr;
  Fiber host;
  int alive = 0;
};

// NOLINTBEGIN(cppcoreguidelines-avoid-non-const-global-variables): the emulated device, which runs one grid at a time
std::mutex device_mutex;
Block block;
alignas(1024) std::array<unsigned char, kMaxSharedBytes + kGuardBytes> shared;
alignas(16) std::array<std::array<void*, kStackWords>, kMaxThreads> stacks;
// NOLINTEND(cppcoreguidelines-avoid-non-const-global-variables)

void suspend() {
  Fiber* const from = block.running;
  block.running = block.ready.empty() ? &block.host : block.ready.back();
  if (!block.ready.empty()) block.ready.pop_back();
  threadIdx = block.running->index;
  if (block.running != from) switch_stack(&from->stack, block.running->stack);
}

void wake(std::vector<Fiber*>& waiting) {
  block.ready.insert(block.ready.end(), waiting.rbegin(), waiting.rend());
  waiting.clear();
}

void release_if_full(Barrier& barrier, int threads) {
  if (barrier.arrived < threads) return;
  for (Fiber* fiber : barrier.waiting) fiber->flags_seen = barrier.flags;
  wake(barrier.waiting);
  barrier.arrived = barrier.flags = 0;
}

void release_if_full(Meeting& meeting, uint32_t lanes) {
  if (meeting.arrived == 0 || meeting.arrived != lanes) return;
  if (meeting.instruction != nullptr) meeting.instruction(meeting.operands);
  wake(meeting.waiting);
  meeting.arrived = 0;
  meeting.operands = {};
}

void run_fiber() {
  (*block.body)();
  Warp& warp = block.warps[block.running->rank / kLanes];
  warp.alive &= ~(1U << lane());
  release_if_full(block.barriers[0], --block.alive);
  for (auto& [mask, meeting] : warp.meetings) release_if_full(meeting, mask & warp.alive);
  suspend();
}

/// This library's thread-local storage, where __shared__ variables live.
std::span<unsigned char> static_shared_memory() {
  std::span<unsigned char> found;
  dl_iterate_phdr(
      [](dl_phdr_info* library, size_t, void* result) {
        if (std::strstr(library->dlpi_name, "libemulated_kernels") == nullptr) return 0;
        for (const auto& segment : std::span(library->dlpi_phdr, library->dlpi_phnum)) {
          if (segment.p_type != PT_TLS || library->dlpi_tls_data == nullptr) continue;
          *static_cast<decltype(found)*>(result) = {static_cast<unsigned char*>(library->dlpi_tls_data),
                                                    segment.p_memsz};
        }
        return 1;
      },
      &found);
  return found;
}

void run_block(int threads, bool backwards) {
  block.fibers.assign(threads, {});
  block.warps.assign((threads + kLanes - 1) / kLanes, {});
  block.barriers = {};
  block.waiting_at.clear();
  block.alive = threads;
  for (unsigned rank = 0; rank < block.fibers.size(); ++rank) {
    Fiber& fiber = block.fibers[rank];
    fiber.rank = rank;
    fiber.index = {rank % blockDim.x, rank / blockDim.x % blockDim.y, rank / (blockDim.x * blockDim.y)};
    stacks[rank][kStackWords - 2] = reinterpret_cast<void*>(run_fiber);  // where switch_stack returns to
    fiber.stack = static_cast<void*>(&stacks[rank][kStackWords - 2 - kSavedRegisters]);
    block.warps[rank / kLanes].alive |= 1U << rank % kLanes;
    block.ready.push_back(&fiber);
  }
  if (!backwards) std::ranges::reverse(block.ready);
  block.running = &block.host;
  suspend();
  if (block.alive > 0) throw std::runtime_error("Emulator: threads wait for others that never arrive");
}

}  // namespace

void run_grid(dim3 grid, dim3 threads, int shared_bytes, const std::function<void()>& thread) {
  const unsigned count = threads.x * threads.y * threads.z;
  if (count == 0 || count > kMaxThreads || shared_bytes > kMaxSharedBytes || std::max(grid.y, grid.z) > 65535) {
    throw std::runtime_error("Emulator: invalid launch configuration");
  }
  const std::scoped_lock lock(device_mutex);
  const std::span<unsigned char> variables = static_shared_memory();
  const std::span<unsigned char> guard(shared.data() + shared_bytes, kGuardBytes);
  gridDim = grid;
  blockDim = threads;
  block.body = &thread;
  for (unsigned i = 0; i < grid.x * grid.y * grid.z; ++i) {
    blockIdx = {i % grid.x, i / grid.x % grid.y, i / (grid.x * grid.y)};
    std::ranges::fill(variables, kPoison);
    std::memset(shared.data(), kPoison, shared_bytes + kGuardBytes);
    run_block(count, i % 2 == 1);
    if (std::ranges::count(guard, kPoison) != kGuardBytes) throw std::runtime_error("Emulator: shared memory overrun");
  }
}

void* dynamic_shared_memory() { return shared.data(); }

int lane() { return block.running->rank % kLanes; }

void expect(bool condition, const char* fault) {
  if (condition) return;
  std::fprintf(stderr, "Emulator: %s, in thread %d of block (%u, %u, %u)\n", fault, block.running->rank, blockIdx.x,
               blockIdx.y, blockIdx.z);
  std::abort();
}

int sync_block(int id, int threads, bool flag) {
  Barrier& barrier = block.barriers.at(id);
  barrier.waiting.push_back(block.running);
  barrier.flags += flag ? 1 : 0;
  arrive(id, threads > 0 ? threads : block.alive);
  suspend();
  return block.running->flags_seen;
}

void arrive(int id, int threads) {
  ++block.barriers.at(id).arrived;
  release_if_full(block.barriers[id], threads);
}

void wait_at(const void* address) {
  block.waiting_at[address].push_back(block.running);
  suspend();
}

void notify(const void* address) { wake(block.waiting_at[address]); }

void converge(uint32_t mask, void* operands, void (*instruction)(const Lanes&)) {
  Warp& warp = block.warps[block.running->rank / kLanes];
  Meeting& meeting = warp.meetings[mask];
  expect((mask >> lane() & 1) != 0, "a lane is missing from its own mask");
  expect(meeting.arrived == 0 || meeting.instruction == instruction, "lanes meet at different instructions");
  meeting.instruction = instruction;
  meeting.arrived |= 1U << lane();
  meeting.operands[lane()] = operands;
  meeting.waiting.push_back(block.running);
  release_if_full(meeting, mask & warp.alive);
  suspend();
}

void start_copy(void* destination, const void* source, int bytes) {
  expect((std::bit_cast<uintptr_t>(destination) | std::bit_cast<uintptr_t>(source)) % bytes == 0, "misaligned copy");
  std::memset(destination, kPoison, bytes);
  block.running->copies.push_back({destination, source, bytes, block.running->committed_groups});
}

void commit_copies() { ++block.running->committed_groups; }

void finish_copies(int pending_groups) {
  std::erase_if(block.running->copies, [&](const Copy& copy) {
    if (copy.group >= block.running->committed_groups - pending_groups) return false;
    if (copy.source == nullptr) {
      std::memset(copy.destination, 0, copy.bytes);
    } else {
      std::memcpy(copy.destination, copy.source, copy.bytes);
    }
    return true;
  });
}

}  // namespace blockdraft::emulator
