// The tuner's cache. Whatever it holds, the tuner must choose one of the candidates and be able to save.
#include <c10/util/Exception.h>

#include "fuzz/input.h"
#include "kernels/tuner.h"

void blockdraft::fuzz::parse(std::string_view input, const Path& folder) {
  constexpr int kCandidates = 3;
  kernels::Tuner tuner(write(folder / "cache.json", input));
  kernels::Tuner::Choices keys = tuner.choices();
  keys["new"];
  for (const auto& [key, stored] : keys) {
    const int chosen = tuner.choose(key, kCandidates, [](int candidate) { return 1.0 / (1 + candidate); });
    TORCH_CHECK(chosen >= 0 && chosen < kCandidates);
  }
}
