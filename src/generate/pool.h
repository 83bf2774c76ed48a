// The pages of a cache, or its places for sequences, with a count of who holds each.
#pragma once

#include <cstdint>
#include <numeric>
#include <span>
#include <vector>

namespace blockdraft {

/// Index 0 is never given out. The rows that pad a step write there.
class Pool {
 public:
  explicit Pool(int64_t size) : holders_(size), free_(size - 1) { std::iota(free_.rbegin(), free_.rend(), 1); }

  int64_t available() const { return std::ssize(free_); }

  int32_t take() {
    const int32_t index = free_.back();
    free_.pop_back();
    holders_[index] = 1;
    return index;
  }

  void share(std::span<const int32_t> indices) {
    for (const int32_t index : indices) ++holders_[index];
  }

  void release(std::span<const int32_t> indices) {
    for (const int32_t index : indices) release(index);
  }

  void release(int32_t index) {
    if (--holders_[index] == 0) free_.push_back(index);
  }

 private:
  std::vector<int32_t> holders_;
  std::vector<int32_t> free_;
};

}  // namespace blockdraft
