#include "train/plan/measured_rates.h"

#include <array>

#include <ATen/Parallel.h>

#include "base/json.h"

namespace blockdraft {
namespace {

constexpr std::array kFields{std::pair{"flops", &Rates::flops}, std::pair{"bytes_per_second", &Rates::bytes_per_second},
                             std::pair{"link_bytes_per_second", &Rates::link_bytes_per_second}};

/// The version is in the name, so that releases which measure differently can share a cache.
Path rates_path(const Path& cache_folder) { return cache_folder / "rates-v1.json"; }

MeasuredRates parse_rates(const Config& file) {
  MeasuredRates stored;
  for (const auto& entry : file.values().items()) {
    for (const auto& [name, member] : kFields) stored[entry.key()].*member = file.section(entry.key()).get(name, 0.0);
  }
  return stored;
}

}  // namespace

std::string kind_of(at::Device device) {
  return device.is_cpu() ? concat("CPU, threads: ", at::get_num_threads()) : describe(device).name;
}

MeasuredRates read_rates(const Path& cache_folder) {
  std::error_code unreadable;
  if (!std::filesystem::exists(rates_path(cache_folder), unreadable)) return {};
  try {
    return parse_rates(Config::read(rates_path(cache_folder)));
  } catch (const UserError& error) {
    refuse(error.what(), " Delete the file, or run `blockdraft doctor` again.");
  }
}

void store_rates(const Path& cache_folder, const MeasuredRates& measured) {
  MeasuredRates stored;
  try {
    stored = read_rates(cache_folder);
  } catch (const UserError&) {
    stored.clear();  // the damaged file is replaced
  }
  Json file = Json::object();
  for (const MeasuredRates& source : {stored, measured}) {
    for (const auto& [kind, rates] : source) {
      for (const auto& [name, member] : kFields) {
        if (rates.*member > 0) file[kind][name] = rates.*member;
      }
    }
  }
  std::filesystem::create_directories(cache_folder);
  write_json(rates_path(cache_folder), file);
}

}  // namespace blockdraft
