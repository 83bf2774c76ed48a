// Whether a server gives the states that a run asks for. It does not say which layers it was launched with, so that is
// inferred from its states on a short row of fixed tokens, the probe.
#pragma once

#include "features/server/final_norm.h"
#include "features/server/state_file.h"
#include "features/source.h"

namespace blockdraft {

/// A server's answers to the probe, and to the starts of it.
struct Probe {
  static Probe of(ServerClient& client, int64_t server, const TargetInfo& target, const StateLayout& layout);

  std::string url;
  std::vector<int32_t> tokens;
  Tensor states;     // [tokens, layer ids, H] fp32
  Tensor last;       // [starts, H] fp32: the last state of each start's last token
  Tensor likeliest;  // [starts, K] int64: the tokens that the server would write next
  Tensor logprobs;   // [starts, K]
};

/// The norm with which the last state and the head give the server's own log probabilities. Refuses if none does.
/// Only if `spec` has the final hidden state must the scale of the logits agree too.
FinalNorm fit_final_norm(const Probe& probe, const StoredVocabulary& stored, const TargetInfo& target,
                         const FeatureSpec& spec);

struct ServerFindings {
  Json sample;                               // a few values of the probe's states, to compare with when the run resumes
  std::vector<int64_t> unchecked_layer_ids;  // at which a server could give another layer's state unnoticed
  std::vector<std::string> warnings;
};

/// Makes every check of every server. `earlier_sample` is null for a new run.
ServerFindings check_servers(ServerClient& client, const Path& folder, const TargetInfo& target,
                             const FeatureSpec& spec, const Json& earlier_sample);

}  // namespace blockdraft
