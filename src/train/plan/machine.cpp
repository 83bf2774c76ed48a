#include "train/plan/machine.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <set>

#include <ATen/Parallel.h>

#include "base/arithmetic.h"
#include "base/error.h"
#include "ops/gemm/capabilities.h"

namespace blockdraft {
namespace {

struct KnownCard {
  std::string_view name;
  int capability;
  double usable_gib;
  double peak_tflops;  // dense bf16 with fp32 accumulation, from data sheets
  double peak_gigabytes_per_second;
  double link_gigabytes_per_second;  // sustained
};

// NVLink is taken at 80% of its peak. GeForce cards have no peer access, so their copies cross PCIe twice.
constexpr double kNvlink3 = 240;
constexpr double kNvlink4 = 360;
constexpr double kNvlink5 = 720;
constexpr double kPcie4 = 25;
constexpr double kPcie5 = 50;

constexpr auto kKnownCards = std::to_array<KnownCard>({{"A100", 80, 78.5, 312, 2039, kNvlink3},
                                                       {"A100-40GB", 80, 38.8, 312, 1555, kNvlink3},
                                                       {"A100-PCIe", 80, 78.5, 312, 1935, kPcie4},
                                                       {"A100-PCIe-40GB", 80, 38.8, 312, 1555, kPcie4},
                                                       {"H100", 90, 78.5, 989, 3350, kNvlink4},
                                                       {"H100-PCIe", 90, 78.5, 756, 2000, kPcie5},
                                                       {"H100-NVL", 90, 92, 835, 3900, kPcie5},
                                                       {"H200", 90, 139, 989, 4800, kNvlink4},
                                                       {"H200-NVL", 90, 139, 835, 4800, kPcie5},
                                                       {"GH200", 90, 94, 989, 4000, kNvlink4},
                                                       {"B200", 100, 177, 2250, 8000, kNvlink5},
                                                       {"GB200", 100, 183, 2500, 8000, kNvlink5},
                                                       {"L40S", 89, 43.9, 362, 864, kPcie4},
                                                       {"RTX-4090", 89, 23, 165, 1008, kPcie4 / 2},
                                                       {"RTX-5090", 120, 30.8, 210, 1792, kPcie5 / 2},
                                                       {"RTX-PRO-6000", 120, 94, 504, 1597, kPcie5}});

constexpr double kSustainedShare = 0.69;  // of the peak, as measured on an H200
constexpr double kTflopsPerUnknownMultiprocessor = 2;
constexpr double kSustainedBandwidth = 0.875;  // of the peak, on an H200 too
constexpr double kGigabytesPerUnknownMultiprocessor = 8;
constexpr double kFlopsPerCpuThread = 4e10;
constexpr double kBytesPerCpuThread = 8e9;
constexpr int kMostGpus = 64;

std::string comparable(std::string_view name) {
  std::string letters;
  for (const unsigned char letter : name) {
    if (std::isalnum(letter) != 0) letters += static_cast<char>(std::toupper(letter));
  }
  return letters;
}

std::set<std::string> words_of(std::string_view name) {
  std::set<std::string> words;
  while (!name.empty()) {
    const size_t length = std::min(name.find_first_of(" -"), name.size());
    words.insert(comparable(name.substr(0, length)));
    name.remove_prefix(std::min(length + 1, name.size()));
  }
  return words;
}

/// The known card whose name has the most words, all of which are in the driver's name.
std::optional<KnownCard> find_known(const std::string& name) {
  const std::set<std::string> words = words_of(name);
  if (words.contains("LAPTOP") || words.contains("MIG")) return {};  // a smaller chip, or a part of one
  std::optional<KnownCard> best;
  for (const KnownCard& known : kKnownCards) {
    const std::set<std::string> wanted = words_of(known.name);
    if (std::ranges::includes(words, wanted) && (!best || wanted.size() > words_of(best->name).size())) best = known;
  }
  return best;
}

Card sustained(const KnownCard& known) {
  return {.name = std::string(known.name),
          .free_bytes = static_cast<int64_t>(known.usable_gib * kGiB),
          .flops = known.peak_tflops * 1e12 * kSustainedShare,
          .has_fp8 = DeviceInfo{.capability = known.capability}.has_fp8(),
          .bytes_per_second = known.peak_gigabytes_per_second * 1e9 * kSustainedBandwidth,
          .link_bytes_per_second = known.link_gigabytes_per_second * 1e9,
          .keeps_fp8_blocks = ops::keeps_fp8_blocks(known.capability)};
}

Card present_card(at::Device device) {
  const DeviceInfo info = describe(device);
  if (device.is_cpu()) {
    return {.name = info.name,
            .free_bytes = info.free_bytes,
            .flops = kFlopsPerCpuThread * at::get_num_threads(),
            .has_bf16 = info.has_bf16,
            .bytes_per_second = kBytesPerCpuThread * at::get_num_threads(),
            .link_bytes_per_second = kBytesPerCpuThread};
  }
  Card card = card_of(info);
  card.free_bytes += memory_use(device).reserved;
  return card;
}

Card as_measured(Card card, at::Device device, const MeasuredRates& measured) {
  const auto found = measured.find(kind_of(device));
  if (found == measured.end()) return card;
  const Rates& rates = found->second;
  if (rates.flops > 0) card.flops = rates.flops;
  if (rates.bytes_per_second > 0) card.bytes_per_second = rates.bytes_per_second;
  if (rates.link_bytes_per_second > 0) card.link_bytes_per_second = rates.link_bytes_per_second;
  card.rates_measured = rates.flops > 0;
  return card;
}

}  // namespace

Card card_of(const DeviceInfo& gpu) {
  KnownCard sheet = find_known(gpu.name).value_or(
      KnownCard{.peak_tflops = kTflopsPerUnknownMultiprocessor * gpu.multiprocessors,
                .peak_gigabytes_per_second = kGigabytesPerUnknownMultiprocessor * gpu.multiprocessors,
                .link_gigabytes_per_second = kPcie4 / 2});
  sheet.capability = gpu.capability;
  Card card = sustained(sheet);
  card.name = gpu.name;
  card.free_bytes = gpu.free_bytes;
  return card;
}

Machine Machine::measured(const std::optional<Path>& cache_folder) {
  Machine machine;
  if (cache_folder) machine.measured_ = read_rates(*cache_folder);
  return machine;
}

Machine::Machine(const std::string& assumed) {
  const char* end = assumed.data() + assumed.size();
  const char* rest = std::from_chars(assumed.data(), end, gpus_).ptr;
  if (rest == assumed.data()) gpus_ = 1;
  const std::string name = comparable(*rest == 'x' ? rest + 1 : rest);
  std::vector<std::string_view> names;
  for (const KnownCard& known : kKnownCards) {
    names.push_back(known.name);
    if (comparable(known.name) == name) assumed_ = sustained(known);
  }
  require(assumed_ && gpus_ > 0 && gpus_ <= kMostGpus, "--gpus takes a count and a card, as in 8xH200, not \"", assumed,
          "\". The cards are ", join(names), ".");
}

at::Device Machine::find(const std::string& name) const {
  if (!assumed_ || name == "cpu") return parse_device(name);
  for (int index = 0; index < gpus_; ++index) {
    if (name == "cuda" || name == concat("cuda:", index)) return {at::kCUDA, static_cast<c10::DeviceIndex>(index)};
  }
  refuse("There is no device ", name, " among the ", gpus_, " of --gpus.");
}

const Card& Machine::card(at::Device device) const {
  if (assumed_ && device.is_cuda()) return *assumed_;
  if (!asked_.contains(device.str())) asked_[device.str()] = as_measured(present_card(device), device, measured_);
  return asked_[device.str()];
}

}  // namespace blockdraft
