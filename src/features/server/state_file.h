// The file in which vLLM leaves the hidden states of one row.
#pragma once

#include "features/server/client.h"

namespace blockdraft {

/// The states that a server must be launched with. vLLM's state i is the input of layer i, and it sorts them.
struct StateLayout {
  StateLayout(const std::vector<int64_t>& taps, const TargetInfo& target, bool with_final_state);

  std::vector<int64_t> layer_ids;  // each tap plus 1, and the number of layers for the final state
  std::vector<int64_t> of_taps;    // the index of each tap among those
  int64_t hidden = 0;
  bool has_final_state = true;

  /// The end of a message about a server that has other states.
  std::string remedy() const;
};

struct ServedRow {
  ServerClient::Answer answer;
  Tensor states;  // [tokens, layer ids, H] in the server's dtype, on the host
};

/// Waits for the request's file, maps it and deletes it. Refuses the states of other tokens, another shape, and zeros.
ServedRow receive_row(ServerClient& client, int64_t request, Tokens row, const StateLayout& layout);

}  // namespace blockdraft
