#include "drafter/loss.h"

#include <charconv>
#include <cmath>
#include <map>

#include "base/error.h"

namespace blockdraft {

kernels::LossMix parse_loss_mix(const std::string& text) {
  kernels::LossMix mix{.ce = 0};
  const std::map<std::string, float*> weights{{"ce", &mix.ce}, {"kl", &mix.kl}, {"tv", &mix.tv}, {"lk", &mix.lk}};
  bool valid = !text.empty();
  std::istringstream terms(text);
  for (std::string term; valid && std::getline(terms >> std::ws, term, ',');) {
    const size_t colon = term.find(':');
    const std::string number = colon == std::string::npos ? "1" : term.substr(colon + 1);
    const auto weight = weights.find(term.substr(0, colon));
    const char* end = number.data() + number.size();
    valid = weight != weights.end() && *weight->second == 0 &&
            std::from_chars(number.data(), end, *weight->second).ptr == end && std::isnormal(*weight->second) &&
            *weight->second > 0;
  }
  require(valid && mix.ce + mix.kl + mix.tv + mix.lk > 0,
          "--loss takes ce, kl, tv or lk, or a mix with positive weights such as ce:0.1,tv:0.9, not \"", text, "\".");
  return mix;
}

double default_gamma(int64_t block_size) {
  const auto size = static_cast<double>(block_size);
  if (size <= 10) return size / 2;
  return size <= 16 ? 5 + (size - 10) / 3 : size * 7 / 16;
}

}  // namespace blockdraft
