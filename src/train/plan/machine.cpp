#include "train/plan/machine.h"

#include <algorithm>
#include <array>
#include <charconv>

#include <ATen/Parallel.h>

#include "base/arithmetic.h"
#include "base/error.h"

namespace blockdraft {
namespace {

struct KnownCard {
  std::string_view name;
  double usable_gib;
  double peak_tflops;  // dense bf16 with fp32 accumulation, from data sheets
  bool has_fp8;
  double peak_gigabytes_per_second;
};

constexpr std::array<KnownCard, 9> kKnownCards{{{"A100", 78.5, 312, false, 2039},
                                                {"A100-40GB", 38.8, 312, false, 1555},
                                                {"H100", 78.5, 989, true, 3350},
                                                {"H200", 139, 989, true, 4800},
                                                {"B200", 177, 2250, true, 8000},
                                                {"L40S", 43.9, 362, true, 864},
                                                {"RTX-4090", 23, 165, true, 1008},
                                                {"RTX-5090", 30.8, 210, true, 1792},
                                                {"RTX-PRO-6000", 94, 504, true, 1597}}};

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

Card present_card(at::Device device) {
  const DeviceInfo info = describe(device);
  if (device.is_cpu())
    return {info.name, info.free_bytes, kFlopsPerCpuThread * at::get_num_threads(),
            false,     info.has_bf16,   kBytesPerCpuThread * at::get_num_threads()};
  double tflops = kTflopsPerUnknownMultiprocessor * info.multiprocessors;
  double gigabytes = kGigabytesPerUnknownMultiprocessor * info.multiprocessors;
  for (const KnownCard& known : kKnownCards) {
    if (comparable(info.name).find(comparable(known.name)) == std::string::npos) continue;
    tflops = known.peak_tflops;
    gigabytes = known.peak_gigabytes_per_second;
  }
  return {info.name, info.free_bytes + memory_use(device).reserved, tflops * 1e12 * kSustainedShare, info.has_fp8(),
          true,      gigabytes * 1e9 * kSustainedBandwidth};
}

}  // namespace

Machine::Machine(const std::string& assumed) {
  const char* end = assumed.data() + assumed.size();
  const char* rest = std::from_chars(assumed.data(), end, gpus_).ptr;
  if (rest == assumed.data()) gpus_ = 1;
  const std::string name = comparable(*rest == 'x' ? rest + 1 : rest);
  std::vector<std::string_view> names;
  for (const KnownCard& known : kKnownCards) {
    names.push_back(known.name);
    if (comparable(known.name) != name) continue;
    assumed_ = {std::string(known.name),
                static_cast<int64_t>(known.usable_gib * kGiB),
                known.peak_tflops * 1e12 * kSustainedShare,
                known.has_fp8,
                true,
                known.peak_gigabytes_per_second * 1e9 * kSustainedBandwidth};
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
  if (!asked_.contains(device.str())) asked_[device.str()] = present_card(device);
  return asked_[device.str()];
}

}  // namespace blockdraft
