// How threads hand work to each other. A stop request closes every channel and barrier that shares its token.
#pragma once

#include <chrono>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <optional>
#include <stop_token>
#include <utility>

namespace blockdraft {

/// Thrown by every wait once the threads are told to stop. It is never the cause.
class Closed : public std::exception {
 public:
  const char* what() const noexcept override { return "The pipeline was stopped"; }
};

/// A bounded queue for any number of senders and receivers.
template <class T>
class Channel {
 public:
  Channel(size_t capacity, std::stop_token stop) : capacity_(capacity), stop_(std::move(stop)) {}

  void push(T item) {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, stop_, [&] { return items_.size() < capacity_; });
    if (stop_.stop_requested()) throw Closed();
    items_.push_back(std::move(item));
    changed_.notify_all();
  }

  T pop() {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, stop_, [&] { return !items_.empty(); });
    return *take();
  }

  std::optional<T> pop_within(std::chrono::milliseconds patience) {
    std::unique_lock lock(mutex_);
    changed_.wait_for(lock, stop_, patience, [&] { return !items_.empty(); });
    return take();
  }

 private:
  std::optional<T> take() {
    if (stop_.stop_requested()) throw Closed();
    if (items_.empty()) return {};
    std::optional<T> item = std::move(items_.front());
    items_.pop_front();
    changed_.notify_all();
    return item;
  }

  size_t capacity_;
  std::stop_token stop_;
  std::mutex mutex_;
  std::condition_variable_any changed_;
  std::deque<T> items_;
};

/// Lets its parties go on each time that all of them have arrived.
class Barrier {
 public:
  Barrier(size_t parties, std::stop_token stop) : parties_(parties), stop_(std::move(stop)) {}

  void arrive_and_wait() {
    std::unique_lock lock(mutex_);
    const size_t opening = arrivals_++ / parties_ + 1;
    if (arrivals_ % parties_ == 0) opened_.notify_all();
    if (!opened_.wait(lock, stop_, [&] { return arrivals_ / parties_ >= opening; })) throw Closed();
  }

 private:
  size_t parties_;
  std::stop_token stop_;
  std::mutex mutex_;
  std::condition_variable_any opened_;
  size_t arrivals_ = 0;
};

}  // namespace blockdraft
