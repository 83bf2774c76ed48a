#include "base/worker_threads.h"

#include <iostream>

#include "base/channel.h"

namespace blockdraft {
namespace {

constexpr std::chrono::seconds kGracePeriod{15};

[[noreturn]] void abandon_process(const std::exception_ptr& cause) {
  try {
    std::rethrow_exception(cause);
  } catch (const std::exception& error) {
    std::cerr << "error: " << error.what() << '\n';
  }
  std::cerr << "A worker did not stop, so the process ends here. Run the same command to resume.\n";
  std::_Exit(1);
}

}  // namespace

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
    if (first_error_) abandon_process(first_error_);
  }
}

}  // namespace blockdraft
