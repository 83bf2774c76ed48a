// The shape of a drafter, whichever layout it is stored in.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "ops/attention/anchor_attention.h"
#include "target/info.h"

namespace blockdraft {

constexpr int64_t kMinBlockSize = 2;
constexpr int64_t kMaxBlockSize = 32;
/// transformers, speculators and llama.cpp count the embedding as hidden state 0, so tap n is their state n + 1.
constexpr int64_t kHiddenStateOffset = 1;

class Variant;
struct RotaryConfig;
std::shared_ptr<const Variant> plain_dflash();

/// What the drafters of targets like Gemma do to the tables that they borrow.
struct Scales {
  double embedding = 1;
  double logits = 1;
  double soft_cap = 0;  // a scaled logit z becomes cap * tanh(z / cap); 0 for none

  bool changes_logits() const { return logits != 1 || soft_cap > 0; }
};

struct DrafterConfig {
  int64_t hidden = 0;
  int64_t mlp_width = 0;
  int64_t heads = 0;
  int64_t kv_heads = 0;
  int64_t head_size = 0;
  int64_t block_size = 0;
  int64_t vocabulary = 0;
  int64_t target_layers = 0;
  int64_t max_positions = 0;
  int32_t mask_token = 0;
  double norm_eps = 0;
  double rope_theta = 0;
  std::vector<int64_t> taps;            // n means the target's residual stream after its layer n, counted from 0
  std::vector<ops::Visibility> layers;  // the window and causality of each of the drafter's layers
  std::shared_ptr<const Variant> variant = plain_dflash();
  RopeScaling rope_scaling;
  int64_t trained_length = 0;  // the tokens of the longest row that it was trained on, or 0 if that is not known
  Scales scales;

  int64_t query_width() const { return heads * head_size; }
  int64_t kv_width() const { return kv_heads * head_size; }
  int64_t feature_width() const { return std::ssize(taps) * hidden; }
  RotaryConfig rotary() const;
  /// Whether the anchor's slot predicts a token too.
  bool shifted() const;
  /// How many tokens a block drafts.
  int64_t drafts() const { return shifted() ? block_size : block_size - 1; }
  /// How many whole blocks, at least one, make `head_rows` rows of logits.
  int64_t blocks_in(int64_t head_rows) const { return std::max<int64_t>(head_rows / drafts(), 1); }
  /// Whether the variant adjusts the logits of the target's head.
  bool has_own_head() const;
  /// The same drafter without what its variant adds.
  DrafterConfig backbone() const;
  /// How many of the target's layers must run to give the taps.
  int64_t tapped_depth() const;

  /// Refuses a drafter that is impossible, or was made for another target. `name` says which drafter in messages.
  void check_against(const TargetInfo& target, const std::string& name) const;
};

/// The taps that published drafters of `count` layers use: evenly spread, and short of the target's last layer.
std::vector<int64_t> default_taps(int64_t target_layers, int64_t count);

}  // namespace blockdraft
