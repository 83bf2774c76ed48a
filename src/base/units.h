// Numbers as messages show them.
#pragma once

#include <iomanip>
#include <string>

#include "base/arithmetic.h"
#include "base/error.h"

namespace blockdraft {

inline std::string decimal(double value, int digits) { return concat(std::fixed, std::setprecision(digits), value); }

inline std::string percent(double share) { return decimal(100 * share, 0) + "%"; }

inline double in_gib(int64_t bytes) { return static_cast<double>(bytes) / kGiB; }

inline std::string gibibytes(int64_t bytes) { return decimal(in_gib(bytes), in_gib(bytes) < 1 ? 3 : 1) + " GiB"; }

}  // namespace blockdraft
