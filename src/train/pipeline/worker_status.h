// What each worker is doing, and how busy it has been.
#pragma once

#include <atomic>
#include <string>

#include <c10/core/Device.h>

namespace blockdraft {

enum class Role { kTarget, kDrafter };

/// One worker writes it, and anyone reads it.
struct WorkerStatus {
  WorkerStatus(Role role, c10::Device device) : role(role), device(device) {}

  /// Also shows the watchdog that the worker lives.
  void set_activity(const char* next) {
    activity = next;
    ++heartbeats;
  }

  const Role role;
  const c10::Device device;
  std::atomic<const char*> activity = "starting";
  std::atomic<int64_t> heartbeats = 0;
  std::atomic<int64_t> micro_batches = 0;
  std::atomic<double> busy_seconds = 0;
};

/// A worker's totals since the first step.
struct WorkerReport {
  Role role = Role::kTarget;
  std::string device;
  int64_t micro_batches = 0;
  double busy_seconds = 0;
  double waiting_seconds = 0;

  std::string role_name() const { return role == Role::kTarget ? "target" : "drafter"; }
};

}  // namespace blockdraft
