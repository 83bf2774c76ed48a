// Times an op's candidate algorithms on one kind of GPU, and remembers the fastest.
#pragma once

#include <condition_variable>
#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <set>
#include <string>

#include "base/files.h"

namespace blockdraft::kernels {

/// Any thread may call it. A key is timed once while other keys proceed, and a call's arguments stay on its stack.
class Tuner {
 public:
  using Choices = std::map<std::string, int>;
  /// Runs one candidate and returns its time, or infinity if it cannot run.
  using Measure = std::function<double(int candidate)>;

  /// `cache` is a file for this GPU, driver and build alone. If it is damaged it is rebuilt.
  explicit Tuner(std::optional<Path> cache = {});

  /// The fastest of `candidates`. Once frozen, a new key gets candidate 0 untimed.
  int choose(const std::string& key, int candidates, const Measure& measure);
  void freeze();

  Choices choices() const;
  /// Overrides the cache, so that a resumed run computes as it did before.
  void adopt(const Choices& choices);

 private:
  void save() const;

  std::optional<Path> cache_;
  mutable std::mutex mutex_;
  std::condition_variable finished_;
  Choices choices_;
  std::set<std::string> in_progress_;
  bool frozen_ = false;
};

}  // namespace blockdraft::kernels
