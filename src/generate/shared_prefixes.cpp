#include "generate/shared_prefixes.h"

#include <map>

#include <ATen/ops/tensor.h>

#include "generate/lazy_graph.h"

namespace blockdraft {
namespace {

/// Stands between layers that run on the distinct prefixes, and a mixer that wants whole rows.
class SpreadingMixer final : public TokenMixer {
 public:
  SpreadingMixer(TokenMixer& inner, Tensor prefix_of_token, Tensor token_of_prefix)
      : inner_(inner), prefix_of_token_(std::move(prefix_of_token)), token_of_prefix_(std::move(token_of_prefix)) {}

  Tensor spread(const Tensor& prefixes) const { return prefixes.index_select(0, prefix_of_token_); }
  Tensor condense(const Tensor& tokens) const { return tokens.index_select(0, token_of_prefix_); }

  Tensor attend(int64_t layer, const Tensor& q, const Tensor& k, const Tensor& v) override {
    return condense(inner_.attend(layer, spread(q), spread(k), spread(v)));
  }

  Tensor recur(int64_t layer, const ops::DeltaInputs& inputs, const ops::DeltaWeights& weights) override {
    return condense(
        inner_.recur(layer, {spread(inputs.qkv), spread(inputs.z), spread(inputs.a), spread(inputs.b)}, weights));
  }

 private:
  TokenMixer& inner_;
  Tensor prefix_of_token_;
  Tensor token_of_prefix_;
};

}  // namespace

TargetOutput forward_sharing_prefixes(const Target& target, std::span<const Tokens> rows, const Tensor& tokens,
                                      const Tensor& positions, TokenMixer& mixer, const OutputRequest& request) {
  std::map<std::pair<int32_t, int32_t>, int32_t> extensions;  // of a prefix by a token
  std::vector<int32_t> prefix_of_token;
  std::vector<int32_t> token_of_prefix;
  for (const Tokens row : rows) {
    for (int32_t prefix = -1; const int32_t token : row) {
      const auto [entry, is_new] = extensions.try_emplace({prefix, token}, token_of_prefix.size());
      if (is_new) token_of_prefix.push_back(static_cast<int32_t>(prefix_of_token.size()));
      prefix = entry->second;
      prefix_of_token.push_back(prefix);
    }
  }
  token_of_prefix.resize(padded_pass(std::ssize(token_of_prefix), tokens.device()));
  prefix_of_token.resize(tokens.size(0));
  if (token_of_prefix.size() == prefix_of_token.size()) return target.forward(tokens, positions, mixer, request);

  SpreadingMixer sharing(mixer, at::tensor(prefix_of_token).to(tokens.device()),
                         at::tensor(token_of_prefix).to(tokens.device()));
  const TargetOutput output = target.forward(sharing.condense(tokens), sharing.condense(positions), sharing, request);
  return {.taps = sharing.spread(output.taps), .final_hidden = sharing.spread(output.final_hidden)};
}

}  // namespace blockdraft
