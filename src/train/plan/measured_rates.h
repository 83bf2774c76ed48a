// What `doctor` has measured, kept in the cache folder for later plans.
#pragma once

#include <map>
#include <string>

#include "base/device.h"
#include "base/files.h"

namespace blockdraft {

/// As in a `Card`, and 0 if not measured.
struct Rates {
  double flops = 0;
  double bytes_per_second = 0;
  double link_bytes_per_second = 0;
};

/// By `kind_of` the device.
using MeasuredRates = std::map<std::string, Rates>;

/// A GPU's name, or the CPU with its number of threads.
std::string kind_of(at::Device device);

/// Empty if there is no file. Refuses one that is damaged.
MeasuredRates read_rates(const Path& cache_folder);
/// Keeps what is stored of other kinds and of rates that were not measured, unless the file is damaged.
void store_rates(const Path& cache_folder, const MeasuredRates& measured);

}  // namespace blockdraft
