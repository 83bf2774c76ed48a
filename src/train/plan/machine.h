// The devices that a run is planned for, present or not.
#pragma once

#include <map>
#include <string>

#include "base/device.h"
#include "train/plan/measured_rates.h"

namespace blockdraft {

/// A GPU, or the CPU.
struct Card {
  std::string name;
  int64_t free_bytes = 0;
  double flops = 0;  // of large bf16 GEMMs, sustained
  bool has_fp8 = false;
  bool has_bf16 = true;
  double bytes_per_second = 0;       // of its memory, sustained
  double link_bytes_per_second = 0;  // one way to a peer, over NVLink or PCIe, sustained
  bool keeps_fp8_blocks = false;     // otherwise block-scaled FP8 weights are widened as they load
  bool rates_measured = false;       // by `doctor`, and not taken from a data sheet
};

/// The card that the driver describes so. Its rates come from its data sheet if it is known, and else from its size.
Card card_of(const DeviceInfo& gpu);

class Machine {
 public:
  /// This one.
  Machine() : gpus_(gpu_count()) {}
  /// This one, with the rates that `doctor` has stored in `cache_folder`.
  static Machine measured(const std::optional<Path>& cache_folder);
  /// As in "8xH200".
  explicit Machine(const std::string& assumed);

  int gpus() const { return gpus_; }
  /// As `parse_device`, on this machine.
  at::Device find(const std::string& name) const;
  /// Asks a device only once, and only if it is to be used, since asking takes some of its memory.
  const Card& card(at::Device device) const;

 private:
  int gpus_ = 0;
  std::optional<Card> assumed_;
  MeasuredRates measured_;
  mutable std::map<std::string, Card> asked_;
};

}  // namespace blockdraft
