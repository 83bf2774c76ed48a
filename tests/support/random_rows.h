#pragma once

#include "base/random.h"
#include "data/token_rows.h"

namespace blockdraft::testing {

/// Conversations of 4 to `longest` tokens. Turns change at random, and each row ends in a reply.
inline std::vector<Row> random_rows(int64_t count, int64_t longest, int64_t vocabulary, Random& random) {
  std::vector<Row> rows(count);
  for (Row& row : rows) {
    bool trained = false;
    for (int64_t left = 4 + random.below(longest - 3); left > 0; --left) {
      trained = left <= 2 || trained != (random.below(6) == 0);
      row.tokens.push_back(static_cast<int32_t>(random.below(vocabulary)));
      row.trained.push_back(trained ? 1 : 0);
    }
  }
  return rows;
}

}  // namespace blockdraft::testing
