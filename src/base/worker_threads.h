// Threads that succeed or fail together.
#pragma once

#include <condition_variable>
#include <exception>
#include <functional>
#include <mutex>
#include <stop_token>
#include <string>
#include <thread>
#include <vector>

namespace blockdraft {

class WorkerThreads {
 public:
  /// Told that a worker is stuck where no stop request reaches it, in a driver or a socket. The message holds the error
  /// that stopped the others. A program may end the process here, which a library must not.
  using OnStuck = std::function<void(const std::string& message)>;

  static void print_to_stderr(const std::string& message);

  /// The first error requests a stop from `stop`, which closes the channels and barriers that hold its tokens.
  explicit WorkerThreads(std::stop_source stop, OnStuck on_stuck = print_to_stderr)
      : stop_(std::move(stop)), on_stuck_(std::move(on_stuck)) {}

  /// Runs each of `workers` on a thread of its own, and `lead` on this one. When `lead` returns the workers are
  /// stopped. Throws the first error of any of them, once all have ended, however long a stuck one takes.
  void run(const std::vector<std::function<void()>>& workers, const std::function<void()>& lead);

 private:
  void guard(const std::function<void()>& work);
  void await_workers(size_t count);

  std::stop_source stop_;
  OnStuck on_stuck_;
  std::mutex mutex_;
  std::condition_variable worker_ended_;
  size_t ended_ = 0;
  std::exception_ptr first_error_;
};

}  // namespace blockdraft
