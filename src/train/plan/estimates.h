// The memory and time that a plan should take.
#pragma once

#include "train/plan/plan.h"

namespace blockdraft {

/// The master weight and two moments, in memory and in a checkpoint.
constexpr int64_t kStateBytesPerParameter = 12;

/// The arithmetic that one micro-batch cannot avoid.
struct Flops {
  double gemm = 0;
  double mixing = 0;  // attention and the delta rule
};
double seconds_for(const Flops& flops, ops::Precision precision, const Card& card);
double seconds_to_read(double bytes, const Card& card);

Flops target_flops(const RunConfig& config, const FeatureSource& source);
Flops drafter_flops(const RunConfig& config);

/// The most that the run's checkpoints and drafters take on disk at once.
int64_t estimate_disk_bytes(const RunConfig& config, int64_t drafter_workers);

/// Of the libraries, for each worker that uses the device.
inline int64_t workspace_bytes(at::Device device) { return device.is_cpu() ? 0 : 96 << 20; }

/// What a device holds in each phase of a run.
struct DeviceBytes {
  int64_t always = 0;
  int64_t training = 0;
  int64_t replying = 0;  // before training, while the first target writes the held-out replies

  int64_t peak() const { return always + std::max(training, replying); }
  DeviceBytes operator+(const DeviceBytes& other) const {
    return {always + other.always, training + other.training, replying + other.replying};
  }
};

/// Sets the plan's two figures for Muon, from its workers and its precision.
void estimate_muon(const PlanInputs& inputs, Plan& plan);

// These take a plan with those, and with its chunk sizes. A stage counts once it has its layers.
DeviceBytes estimate_bytes(const PlanInputs& inputs, const Plan& plan, const DevicePlan& device);
/// The mean time in a step for which the device's drafter workers compute.
double estimate_drafter_seconds(const PlanInputs& inputs, const Plan& plan, const DevicePlan& device);
/// The time in a step for which gradients and weights travel between drafter workers.
double estimate_exchange_seconds(const PlanInputs& inputs, const Plan& plan);
double estimate_step_seconds(const PlanInputs& inputs, const Plan& plan, double exchange_seconds);

/// What `plan` needs for rows that are a micro-batch by themselves. Each "seconds" is with all devices at work: for the
/// target's pass over a token, for each key that a token sees beyond a micro-batch's, and for a micro-batch's anchors.
Json estimate_long_rows(const PlanInputs& inputs, const Plan& plan);

}  // namespace blockdraft
