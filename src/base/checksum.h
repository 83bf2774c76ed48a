#pragma once

#include <array>
#include <cstring>

#include "base/files.h"
#include "base/random.h"

namespace blockdraft {

/// Finds damage, not forgery. Checkpoints store these exact values.
inline uint64_t checksum(Bytes bytes, uint64_t seed = 0) {
  using Lanes = std::array<uint64_t, 4>;  // independent, so that their multiplications overlap
  Lanes lanes{seed, 1, 2, bytes.size()};
  const auto absorb = [&](const std::byte* data, size_t size) {
    Lanes words{};
    std::memcpy(words.data(), data, size);
    for (size_t i = 0; i < lanes.size(); ++i) lanes[i] = mix(lanes[i], words[i]);
  };
  for (; bytes.size() >= sizeof(Lanes); bytes = bytes.subspan(sizeof(Lanes))) absorb(bytes.data(), sizeof(Lanes));
  if (!bytes.empty()) absorb(bytes.data(), bytes.size());
  uint64_t sum = 0;
  for (const uint64_t lane : lanes) sum = mix(sum, lane);
  return sum;
}

inline uint64_t checksum(std::string_view text, uint64_t seed = 0) {
  return checksum(std::as_bytes(std::span(text)), seed);
}

}  // namespace blockdraft
