#include "kernels/tuner.h"

#include <limits>

#include "base/json.h"

namespace blockdraft::kernels {
namespace {

constexpr int kCacheVersion = 1;

Tuner::Choices read_cache(const Path& path) {
  try {
    const Config cache = Config::read(path);
    return cache.get<int>("version") == kCacheVersion ? cache.get<Tuner::Choices>("choices") : Tuner::Choices{};
  } catch (const UserError&) {
    return {};
  }
}

int fastest(int candidates, const Tuner::Measure& measure) {
  int best = 0;
  double best_time = std::numeric_limits<double>::infinity();
  for (int candidate = 0; candidate < candidates; ++candidate) {
    const double time = measure(candidate);
    if (time < best_time) {
      best = candidate;
      best_time = time;
    }
  }
  return best;
}

}  // namespace

Tuner::Tuner(std::optional<Path> cache) : cache_(std::move(cache)) {
  if (cache_) choices_ = read_cache(*cache_);
}

int Tuner::choose(const std::string& key, int candidates, const Measure& measure) {
  if (candidates <= 1) return 0;
  std::unique_lock lock(mutex_);
  finished_.wait(lock, [&] { return !in_progress_.contains(key); });
  const auto known = choices_.find(key);
  if (known != choices_.end() && known->second >= 0 && known->second < candidates) return known->second;
  if (frozen_) return 0;

  in_progress_.insert(key);
  const auto finish = [&] {
    lock.lock();
    in_progress_.erase(key);
    finished_.notify_all();
  };
  lock.unlock();
  int best = 0;
  try {
    best = fastest(candidates, measure);
  } catch (...) {
    finish();
    throw;
  }
  finish();
  choices_[key] = best;
  save();
  return best;
}

void Tuner::freeze() {
  const std::scoped_lock lock(mutex_);
  frozen_ = true;
}

Tuner::Choices Tuner::choices() const {
  const std::scoped_lock lock(mutex_);
  return choices_;
}

void Tuner::adopt(const Choices& choices) {
  const std::scoped_lock lock(mutex_);
  for (const auto& [key, choice] : choices) choices_[key] = choice;
}

void Tuner::save() const {
  if (!cache_) return;
  Choices merged = choices_;
  merged.merge(read_cache(*cache_));  // other processes add keys too
  try {
    std::error_code ignored;
    std::filesystem::create_directories(cache_->parent_path(), ignored);
    write_json(*cache_, {{"version", kCacheVersion}, {"choices", merged}});
  } catch (const UserError&) {  // NOLINT(bugprone-empty-catch): an unwritable cache costs time, not the run
  }
}

}  // namespace blockdraft::kernels
