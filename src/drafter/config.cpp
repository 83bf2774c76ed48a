#include "drafter/config.h"

#include <algorithm>
#include <cmath>

#include "drafter/variants/variant.h"
#include "target/layers/rotary.h"

namespace blockdraft {

RotaryConfig DrafterConfig::rotary() const { return RotaryConfig::of(rope_theta, rope_scaling, head_size); }

bool DrafterConfig::shifted() const { return variant->shifted(); }

bool DrafterConfig::has_own_head() const { return !variant->head_parameters(*this).empty(); }

DrafterConfig DrafterConfig::backbone() const {
  DrafterConfig plain = *this;
  plain.variant = plain_dflash();
  return plain;
}

int64_t DrafterConfig::tapped_depth() const { return std::ranges::max(taps) + 1; }

void DrafterConfig::check_against(const TargetInfo& target, const std::string& name) const {
  const auto require_same = [&](const char* what, int64_t own, int64_t targets) {
    require(own == targets, name, " was made for another target: its ", what, " is ", own, " and this target's is ",
            targets, ".");
  };
  require_same("hidden size", hidden, target.hidden);
  require_same("vocabulary size", vocabulary, target.vocabulary);
  if (target_layers != 0) require_same("number of target layers", target_layers, target.layers);

  require(!taps.empty(), name, " has no taps.");
  for (const int64_t tap : taps) {
    require(tap >= 0 && tap < target.layers, name, " taps layer ", tap, ", but the target's layers are 0 to ",
            target.layers - 1, ".");
  }
  require(mask_token >= 0 && mask_token < vocabulary, name, " has the mask token ", mask_token,
          ", which is outside the vocabulary of ", vocabulary,
          ". Train it with a --mask-token-id that text does not use.");
  require(block_size >= kMinBlockSize && block_size <= kMaxBlockSize, name, " has a block size of ", block_size,
          "; it must be from ", kMinBlockSize, " to ", kMaxBlockSize, ".");
  require(heads % kv_heads == 0, name, " has ", heads, " heads, which ", kv_heads, " KV heads do not divide.");
  require(head_size % 2 == 0, name, " has the odd head size ", head_size, ", which RoPE cannot rotate.");
  require(rotary().is_finite(), name, " has RoPE settings that give frequencies which are not finite.");
  variant->check(*this, name);
}

std::vector<int64_t> default_taps(int64_t target_layers, int64_t count) {
  const auto last = std::max<int64_t>(target_layers - 2, 0);
  if (count == 1) return {std::min(target_layers / 2, last)};
  std::vector<int64_t> taps;
  for (int64_t i = 0; i < count; ++i) {
    const double place = 1 + static_cast<double>(i * (target_layers - 4)) / static_cast<double>(count - 1);
    taps.push_back(std::clamp<int64_t>(std::llrint(place), 0, last));  // ties go to the even layer
  }
  std::ranges::sort(taps);
  taps.erase(std::ranges::unique(taps).begin(), taps.end());  // a shallow target has too few layers
  return taps;
}

}  // namespace blockdraft
