// Counter-based random numbers: a draw depends on its key alone, never on what was drawn before or by whom.
// Checkpoints rely on these exact values to continue in the same order.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <utility>
#include <vector>

namespace blockdraft {

/// Folds `value` into `state` with SplitMix64's finaliser.
constexpr uint64_t mix(uint64_t state, uint64_t value) {
  uint64_t bits = (state ^ value) + 0x9e3779b97f4a7c15ULL;
  bits = (bits ^ (bits >> 30U)) * 0xbf58476d1ce4e5b9ULL;
  bits = (bits ^ (bits >> 27U)) * 0x94d049bb133111ebULL;
  return bits ^ (bits >> 31U);
}

/// Keeps the streams of one seed apart.
enum class Purpose : uint64_t { kRowOrder = 1, kAnchors, kHeldOut, kWeights, kSampling, kBenchmark, kExercises };

class Random {
 public:
  Random(uint64_t seed, Purpose purpose, std::initializer_list<int64_t> counters = {})
      : key_(mix(mix(0, seed), static_cast<uint64_t>(purpose))) {
    for (const int64_t counter : counters) key_ = mix(key_, counter);
  }

  uint64_t bits() { return mix(key_, mix(0, draws_++)); }

  /// In [0, bound).
  int64_t below(int64_t bound) { return static_cast<int64_t>(bits() % static_cast<uint64_t>(bound)); }

  /// In [0, 1).
  double uniform() { return static_cast<double>(bits() >> 11U) * 0x1p-53; }

  /// Moves a uniform sample of `count` items, in random order, to the front.
  template <class T>
  void sample_to_front(std::vector<T>& items, int64_t count) {
    const auto size = static_cast<int64_t>(items.size());
    for (int64_t i = 0; i < count && i < size; ++i) std::swap(items[i], items[i + below(size - i)]);
  }

  template <class T>
  void shuffle(std::vector<T>& items) {
    sample_to_front(items, static_cast<int64_t>(items.size()));
  }

 private:
  uint64_t key_;
  uint64_t draws_ = 0;
};

}  // namespace blockdraft
