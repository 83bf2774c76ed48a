#include "base/worker_threads.h"

#include <iostream>

#include "base/channel.h"

namespace blockdraft {
namespace {

constexpr std::chrono::seconds kGracePeriod{15};

std::string message_of(const std::exception_ptr& error) {
  try {
    std::rethrow_exception(error);
  } catch (const std::exception& known) {
    return known.what();
  } catch (...) {
    return "An unknown error.";
  }
}

}  // namespace

void WorkerThreads::print_to_stderr(const std::string& message) { std::cerr << "error: " << message << '\n'; }

void WorkerThreads::run(const std::vector<std::function<void()>>& workers, const std::function<void()>& lead) {
  std::vector<std::jthread> threads;
  guard([&] {
    for (const auto& work : workers) {
      threads.emplace_back([this, &work] {
        guard(work);
        const std::scoped_lock lock(mutex_);
        ++ended_;
        worker_ended_.notify_all();
      });
    }
    lead();
  });
  stop_.request_stop();
  await_workers(threads.size());
  threads.clear();
  if (first_error_) std::rethrow_exception(first_error_);
}

void WorkerThreads::guard(const std::function<void()>& work) {
  try {
    work();
  } catch (const Closed&) {
    return;  // someone else has the cause
  } catch (...) {
    if (const std::scoped_lock lock(mutex_); !first_error_) first_error_ = std::current_exception();
    stop_.request_stop();
  }
}

void WorkerThreads::await_workers(size_t count) {
  std::unique_lock lock(mutex_);
  const auto all_ended = [&] { return ended_ == count; };
  while (!worker_ended_.wait_for(lock, kGracePeriod, all_ended)) {
    if (!first_error_) continue;
    const std::string cause = message_of(first_error_);
    lock.unlock();
    guard([&] {
      on_stuck_(cause + "\nA worker did not stop. Once the process has ended, run the same command to resume.");
    });
    return;
  }
}

}  // namespace blockdraft
