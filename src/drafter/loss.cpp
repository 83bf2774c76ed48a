#include "drafter/loss.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <sstream>
#include <string_view>

#include "base/error.h"

namespace blockdraft {
namespace {

using kernels::LossMix;

struct Term {
  std::string_view name;  // in --loss
  float LossMix::* weight;
};

constexpr std::array kTerms{
    Term{"ce", &LossMix::ce},
    Term{"kl", &LossMix::kl},
    Term{"tv", &LossMix::tv},
    Term{"lk", &LossMix::lk},
};

/// "a, b or c".
std::string term_names() {
  std::string names(kTerms.front().name);
  for (size_t i = 1; i < kTerms.size(); ++i) names += concat(i + 1 < kTerms.size() ? ", " : " or ", kTerms[i].name);
  return names;
}

/// Reads "name" or "name:weight" into the mix. False if the name is unknown or repeated, or the weight not positive.
bool parse_term(const std::string& text, LossMix& mix) {
  const size_t colon = text.find(':');
  const auto* term = std::ranges::find(kTerms, std::string_view(text).substr(0, colon), &Term::name);
  if (term == kTerms.end() || mix.*term->weight != 0) return false;
  float& weight = mix.*term->weight;
  const std::string number = colon == std::string::npos ? "1" : text.substr(colon + 1);
  const char* end = number.data() + number.size();
  return std::from_chars(number.data(), end, weight).ptr == end && std::isnormal(weight) && weight > 0;
}

}  // namespace

bool Loss::needs_teacher() const {
  constexpr LossMix kCrossEntropy;
  const auto differs = [&](const Term& term) { return mix.*term.weight != kCrossEntropy.*term.weight; };
  return overlap || std::ranges::any_of(kTerms, differs);
}

LossMix parse_loss_mix(const std::string& text) {
  LossMix mix{.ce = 0};
  bool valid = false;
  std::istringstream terms(text);
  for (std::string term; std::getline(terms >> std::ws, term, ',');) {
    valid = parse_term(term, mix);
    if (!valid) break;
  }
  require(valid, "--loss takes ", term_names(), ", or a mix with positive weights such as ce:0.1,tv:0.9, not \"", text,
          "\".");
  return mix;
}

double default_gamma(int64_t block_size) {
  const auto size = static_cast<double>(block_size);
  if (size <= 10) return size / 2;
  return size <= 16 ? 5 + (size - 10) / 3 : size * 7 / 16;
}

}  // namespace blockdraft
