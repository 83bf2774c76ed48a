// Which devices may copy straight to each other. A driver can report peer access and still deliver wrong data, as
// behind some IOMMUs, so each link is tried before it is trusted.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "base/transfer.h"

namespace blockdraft {

/// `copy_on`, unless a test plants a fault.
using DirectCopy = std::function<void(c10::Stream stream, const at::Tensor& to, const at::Tensor& from)>;

/// Copies a pattern on a stream of either device. Returns what went wrong, if anything did.
std::optional<std::string> link_fault(at::Device from, at::Device to, const DirectCopy& copy = copy_on);

class PeerLinks {
 public:
  /// With no link between different devices.
  PeerLinks() = default;
  /// Tries the link from each source to each destination. With `host_staging` none is tried or used.
  PeerLinks(const std::vector<at::Device>& sources, const std::vector<at::Device>& destinations, bool host_staging,
            const DirectCopy& copy = copy_on);

  /// Whether copies from one to the other go through pinned host memory.
  bool stages(at::Device from, at::Device to) const;
  /// Of the links that failed.
  std::optional<std::string> warning() const;

 private:
  using Link = std::pair<at::Device, at::Device>;

  bool host_staging_ = false;
  std::vector<Link> sound_;
  std::vector<Link> faulty_;
  std::string first_fault_;
};

}  // namespace blockdraft
