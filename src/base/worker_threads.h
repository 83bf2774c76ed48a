// Threads that succeed or fail together.
#pragma once

#include <condition_variable>
#include <exception>
#include <functional>
#include <mutex>
#include <stop_token>
#include <thread>
#include <vector>

namespace blockdraft {

class WorkerThreads {
 public:
  /// The first error requests a stop from `stop`, which closes the channels and gates that hold its tokens.
  explicit WorkerThreads(std::stop_source stop) : stop_(std::move(stop)) {}

  /// Runs each of `workers` on a thread of its own, and `lead` on this one. When `lead` returns the workers are
  /// stopped. Throws the first error of any of them. A worker that is stuck where no stop reaches it, in a driver or a
  /// socket, cannot be joined: after a grace period the error is printed and the process ends.
  void run(const std::vector<std::function<void()>>& workers, const std::function<void()>& lead);

 private:
  void guard(const std::function<void()>& work);
  void await_workers(size_t count);

  std::stop_source stop_;
  std::mutex mutex_;
  std::condition_variable worker_ended_;
  size_t ended_ = 0;
  std::exception_ptr first_error_;
};

}  // namespace blockdraft
