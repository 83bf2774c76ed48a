// The families of models that can be targets, each described by how it departs from Llama.
#pragma once

#include <string_view>

#include "base/json.h"

namespace blockdraft {

enum class Biases {
  kQkv,         // always on q, k and v, never on the output
  kAttention,   // on all four if "attention_bias"
  kConfigured,  // the same, and on the MLP if "mlp_bias"
};

enum class Routing {
  kNone,
  kSomeLayers,  // those that "decoder_sparse_step" and "mlp_only_layers" leave
  kWithShared,  // every layer, beside a gated expert that all tokens pass through
};

struct Family {
  std::string_view name;  // "model_type"; with "_text" appended, the language model saved alone
  Biases biases = Biases::kAttention;
  Routing routing = Routing::kNone;
  bool qk_norm = false;
  bool norms_plus_one = false;   // RMSNorm gains are stored less one
  bool gated_attention = false;  // q_proj also gives a sigmoid gate for each head's output
  bool partial_rotary = false;
  bool hybrid = false;        // some layers have a Gated DeltaNet in place of attention
  std::string_view defaults;  // JSON: what transformers assumes for absent keys
};

/// The family of `config`'s "model_type". Others are refused.
const Family& family_of(const Config& config);

}  // namespace blockdraft
