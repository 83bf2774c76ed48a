// Lossless decoding of one sequence: plain, or speculative with a chain or a tree of drafts. Every token is the
// target's own choice, so all three give the same text.
#pragma once

#include <array>
#include <optional>

#include "generate/cached_drafter.h"
#include "generate/lazy_graph.h"
#include "generate/request.h"

namespace blockdraft {

/// In place of a tree's budget: the drafter's likeliest token at each position.
constexpr int64_t kChain = 0;

void check_tree_budget(int64_t budget);

struct Speculation {
  const Drafter* drafter = nullptr;  // without one, decoding is plain
  int64_t tree_budget = kChain;      // nodes besides the root
};

struct Decoded {
  Reply reply;
  std::vector<int32_t> rounds;  // the tokens that each pass of the target after the prefill added to the reply
  double seconds = 0;           // of those rounds
};

/// On a GPU a round is one graph launch, which only the thread that made the decoder may run. The next round is
/// enqueued before the last one's tokens are read, so the device never waits for the host.
class Decoder {
 public:
  Decoder(const Target& target, const Speculation& speculation, ReplySettings settings, int64_t longest_prompt);
  Decoder(const Decoder&) = delete;
  Decoder& operator=(const Decoder&) = delete;

  /// `on_tokens` is given the new tokens of the prefill and of each round. It may throw to cancel.
  Decoded decode(const Prompt& prompt, const std::function<void(Tokens)>& on_tokens = [](Tokens /*tokens*/) {});

 private:
  void prefill(const Prompt& prompt);
  void plain_round(const Graph::Switch& on_switch);
  void speculative_round(const Graph::Switch& on_switch);
  ops::Tree propose();
  Tensor choose(const Tensor& logits, const Tensor& positions) const;
  /// Starts to copy the last pass's tokens to the host, and waits for them. The prefill is pass 0.
  void send(int64_t pass);
  Tokens receive(int64_t pass) const;

  const TargetConfig& config_;
  const ops::Backend& backend_;
  ReplySettings settings_;
  int64_t tree_budget_;
  int64_t longest_prompt_;
  CacheSize size_;
  CachedTarget target_;
  std::optional<CachedDrafter> drafter_;

  // All that passes from one round to the next stays on the device.
  ops::Places places_;
  ops::Tree chain_;  // one node long in plain decoding
  Tensor key_;       // [1] int64
  Tensor anchor_;    // [1] int32: chosen, and not yet seen by the target
  Tensor emitted_;   // [kPathLength] int32: a round's tokens, then -1

  struct HostCopy {
    Tensor tokens;  // on the host
    Event arrived;
  };
  std::array<HostCopy, 2> host_copies_;

  std::vector<c10::Stream> streams_;
  LazyGraph round_;
};

}  // namespace blockdraft
