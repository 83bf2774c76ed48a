#include "features/server/state_file.h"

#include <set>

#include <ATen/ops/tensor.h>

#include "base/safetensors.h"

namespace blockdraft {
namespace {

/// A slot of the server's cache that was never written holds zeros. Of any other state, this reads only the start.
void require_no_zeros(const ServedRow& served, const StateLayout& layout) {
  const Bytes bytes = bytes_of(served.states);
  const size_t states = layout.layer_ids.size();
  const auto size = static_cast<size_t>(layout.hidden * served.states.element_size());
  for (size_t index = 0; index < bytes.size() / size; ++index) {
    if (std::ranges::any_of(bytes.subspan(index * size, size), [](std::byte byte) { return byte != std::byte{}; }))
      continue;
    refuse(served.answer.url, " gave only zeros for token ", index / states, " of a row of ", served.states.size(0),
           ", at layer id ", layout.layer_ids[index % states], ". ", layout.remedy());
  }
}

}  // namespace

StateLayout::StateLayout(const std::vector<int64_t>& taps, const TargetInfo& target, bool with_final_state)
    : hidden(target.hidden), has_final_state(with_final_state) {
  std::set<int64_t> ids;
  if (with_final_state) ids.insert(target.layers);
  for (const int64_t tap : taps) ids.insert(tap + 1);
  layer_ids.assign(ids.begin(), ids.end());
  for (const int64_t tap : taps) of_taps.push_back(std::ranges::find(layer_ids, tap + 1) - layer_ids.begin());
}

std::string StateLayout::remedy() const {
  return concat("Launch it with the line that `blockdraft plan` prints, whose eagle_aux_hidden_state_layer_ids are [",
                join(layer_ids), "].");
}

ServedRow receive_row(ServerClient& client, int64_t request, Tokens row, const StateLayout& layout) {
  ServedRow served{.answer = client.wait(request)};
  const std::string& url = served.answer.url;
  NamedTensors tensors;
  try {
    tensors = read_safetensors(served.answer.file).tensors;
  } catch (const UserError& error) {
    refuse(url, " wrote a file of hidden states that cannot be read, perhaps on a full disk: ", error.what());
  }
  client.discard(request);

  const Tensor& ids = tensors["token_ids"];
  const Tensor& states = served.states = tensors["hidden_states"];
  require(ids.defined() && states.defined() && states.dim() == 3, url,
          " wrote a file without token_ids and hidden_states [tokens, layers, width]. ", layout.remedy());
  require(ids.to(at::kLong).equal(at::tensor(at::ArrayRef(row.data(), row.size())).to(at::kLong)), url,
          " gave the hidden states of other token ids than were sent: ", ids.numel(), " for a row of ", row.size(),
          ". It must take the ids as they are, and have a shared_storage_path of its own.");
  require(states.size(0) == std::ssize(row), url, " gave hidden states for ", states.size(0), " tokens of a row of ",
          row.size(), ". ", layout.remedy());
  require(states.size(2) == layout.hidden, url, " gave hidden states of width ", states.size(2),
          ", and the target's is ", layout.hidden, ". It must serve the model of --target.");
  require(states.size(1) == std::ssize(layout.layer_ids), url, " gave ", states.size(1),
          " hidden states for each token, and the run needs ", layout.layer_ids.size(), ". ", layout.remedy());
  require(states.is_floating_point() && states.element_size() > 1, url, " gave hidden states as ", states.scalar_type(),
          ". Launch it without --kv-cache-dtype.");
  require_no_zeros(served, layout);
  return served;
}

}  // namespace blockdraft
