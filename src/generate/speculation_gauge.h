// Whether speculation pays depends on the batch's size, the contexts' lengths and the text. So it is measured.
#pragma once

#include <array>
#include <cstdint>
#include <map>

namespace blockdraft {

/// For each size of step it times both kinds, and then takes the faster, with a short trial of the other now and then.
class SpeculationGauge {
 public:
  bool next_step_speculates(int64_t size) {
    auto& [kinds, steps] = sizes_[size];
    const int64_t step = steps++;
    if (step < 2 * kTrialSteps) return step >= kTrialSteps;
    const bool is_trial = step % kPeriod < kTrialSteps;
    return (kinds[1].tokens * kinds[0].seconds > kinds[0].tokens * kinds[1].seconds) != is_trial;
  }

  /// `tokens` is the mean over the step's sequences.
  void record(int64_t size, bool speculated, double tokens, double seconds) {
    Kind& kind = sizes_[size].kinds[speculated ? 1 : 0];
    if (++kind.steps <= kSetUpSteps) return;
    kind.tokens = kind.tokens * kMemory + tokens;
    kind.seconds = kind.seconds * kMemory + seconds;
  }

 private:
  static constexpr int64_t kSetUpSteps = 2;  // which tune and capture
  static constexpr int64_t kTrialSteps = 8;
  static constexpr int64_t kPeriod = 512;
  static constexpr double kMemory = 0.9;

  struct Kind {
    int64_t steps = 0;
    double tokens = 0;
    double seconds = 0;
  };
  struct Size {
    std::array<Kind, 2> kinds;  // plain and speculative
    int64_t steps = 0;
  };

  std::map<int64_t, Size> sizes_;
};

}  // namespace blockdraft
