#include "tools/doctor/doctor.h"

#include "base/units.h"
#include "ops/backend.h"
#include "tools/doctor/disk_checks.h"
#include "tools/doctor/link_checks.h"
#include "tools/doctor/op_checks.h"
#include "tools/doctor/rates.h"
#include "tools/doctor/training_check.h"
#include "train/plan/measured_rates.h"

namespace blockdraft::doctor {
namespace {

using Devices = std::vector<at::Device>;

Devices at_least_two(Devices devices) {
  if (devices.size() == 1) devices.push_back(devices.front());
  return devices;
}

/// Workers wait for each other, so a kind of device is planned at the rate of its slowest.
void keep_slowest(double& kept, double measured) {
  if (measured > 0 && (kept == 0 || measured < kept)) kept = measured;
}

class MachineChecks {
 public:
  explicit MachineChecks(const Options& options) : options_(options) {}

  Checks run() && {
    for (const at::Device device : options_.devices) check_device(device);
    if (!usable_.empty()) check_workers();
    begin("disk");
    checks_.push_back(check_locks(options_.folder));
    checks_.push_back(check_disk(options_.folder));
    if (options_.cache_folder && !rates_.empty()) {
      checks_.push_back(run_check("cache", [&] {
        store_rates(*options_.cache_folder, rates_);
        return "holds the measured rates for `plan` and `train`";
      }));
    }
    return std::move(checks_);
  }

 private:
  void begin(const std::string& task) const { options_.progress(task, 0, 1); }

  void check_device(at::Device device) {
    begin(concat("speed of ", device));
    std::string kind;
    checks_.push_back(run_check(concat("device ", device), [&] {
      const ops::Backend backend(device, {});  // which refuses a GPU that this build has no kernels for
      kind = kind_of(device);
      const double flops = measure_flops(device);
      const double bytes_per_second = measure_memory_bytes_per_second(device);
      keep_slowest(rates_[kind].flops, flops);
      keep_slowest(rates_[kind].bytes_per_second, bytes_per_second);
      release_cached_memory(device);
      return concat(decimal(flops / 1e12, flops < 1e13 ? 2 : 0), " TFLOP/s, memory at ",
                    gigabytes_per_second(bytes_per_second));
    }));
    if (!checks_.back().passed) return;
    usable_.push_back(device);
    kinds_.push_back(kind);
    std::ranges::move(check_ops(device, options_.progress), std::back_inserter(checks_));
  }

  void check_workers() {
    for (size_t from = 0; from < usable_.size(); ++from) {
      begin(concat("copies from ", usable_[from]));
      for (size_t to = 0; to < usable_.size(); ++to) {
        if (from == to && usable_.size() > 1) continue;
        const LinkCheck link = check_link(usable_[from], usable_[to], options_.copy);
        checks_.push_back(link.check);
        if (from != to) keep_slowest(rates_[kinds_[to]].link_bytes_per_second, link.bytes_per_second);
      }
    }
    begin("exchange");
    for (const bool staged : {false, true}) checks_.push_back(check_thread_exchange(at_least_two(usable_), staged));
    std::map<std::string, Devices> by_kind;
    for (size_t index = 0; index < usable_.size(); ++index) by_kind[kinds_[index]].push_back(usable_[index]);
    for (const auto& [kind, devices] : by_kind) {
      begin("training");
      checks_.push_back(check_training(at_least_two(devices)));
    }
  }

  const Options& options_;
  Checks checks_;
  Devices usable_;
  std::vector<std::string> kinds_;  // of each of them
  MeasuredRates rates_;
};

}  // namespace

Checks check_machine(const Options& options) { return MachineChecks(options).run(); }

}  // namespace blockdraft::doctor
