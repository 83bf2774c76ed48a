#include "base/multi_device/peer_links.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/randint.h>

#include "base/error.h"

namespace blockdraft {
namespace {

constexpr int64_t kPatternWords = 1 << 19;

}  // namespace

std::optional<std::string> link_fault(at::Device from, at::Device to, const DirectCopy& copy) {
  // Each link has its own pattern, so that what an earlier one left in memory cannot pass for it.
  const auto generator = at::detail::createCPUGenerator(256 * (from.index() + 1) + to.index() + 1);
  for (const at::Device issuer : {from, to}) {
    const at::Tensor pattern = at::randint(INT32_MIN, INT32_MAX, {kPatternWords}, generator, at::kInt);
    const at::Tensor source = pattern.to(from);
    const at::Tensor destination = pattern.bitwise_not().to(to);
    synchronize_device(from);
    synchronize_device(to);
    try {
      copy(current_stream(issuer), destination, source);
      synchronize(current_stream(issuer));
    } catch (const c10::Error& error) {  // as when a GPU has too many peers
      return error.msg().substr(0, error.msg().find('\n'));
    }
    const auto wrong = destination.cpu().ne(pattern).sum().item<int64_t>();
    if (wrong > 0) return concat(wrong, " of ", kPatternWords, " words arrived wrong");
  }
  return {};
}

PeerLinks::PeerLinks(const std::vector<at::Device>& sources, const std::vector<at::Device>& destinations,
                     bool host_staging, const DirectCopy& copy)
    : host_staging_(host_staging) {
  if (host_staging) return;
  for (const at::Device from : sources) {
    for (const at::Device to : destinations) {
      const Link link{from, to};
      const bool is_known = std::ranges::count(sound_, link) + std::ranges::count(faulty_, link) > 0;
      if (from == to || is_known || !has_peer_access(from, to)) continue;
      const std::optional<std::string> fault = link_fault(from, to, copy);
      if (fault && faulty_.empty()) first_fault_ = *fault;
      (fault ? faulty_ : sound_).push_back(link);
    }
  }
}

bool PeerLinks::stages(at::Device from, at::Device to) const {
  return host_staging_ || (from != to && std::ranges::count(sound_, Link{from, to}) == 0);
}

std::optional<std::string> PeerLinks::warning() const {
  if (faulty_.empty()) return {};
  const auto& [from, to] = faulty_.front();
  return concat("A direct copy from ", from, " to ", to, " failed (", first_fault_, ")",
                faulty_.size() > 1 ? concat(", and so did ", faulty_.size() - 1, " of the other links") : "",
                ". These copies go through host memory, which is slower. `blockdraft doctor` tests every link.");
}

}  // namespace blockdraft
