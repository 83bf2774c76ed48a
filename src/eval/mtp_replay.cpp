#include "eval/mtp_replay.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/eye.h>
#include <ATen/ops/scaled_dot_product_attention.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/zeros_like.h>

#include "base/transfer.h"
#include "generate/lazy_graph.h"
#include "ops/attention/anchor_attention.h"

namespace blockdraft {
namespace {

/// Each has a row of logits, and a row of attention scores for every head.
constexpr int64_t kAnchorsAtOnce = 128;

class AttentionMixer : public TokenMixer {
 public:
  ops::Activation recur(int64_t /*layer*/, const ops::DeltaInputs& /*inputs*/, const ops::DeltaWeights& /*weights*/,
                        ops::Scaling /*scaling*/) final {
    TORCH_CHECK(false, "An MTP head only attends");
  }
};

/// The head's pass over a whole text. Row i is what it knows once token i + 1 is the anchor.
class TextPass final : public AttentionMixer {
 public:
  TextPass(const MtpHead& head, Tokens text) : backend_(*head.target().backend()), length_(std::ssize(text)) {
    const int64_t rows = padded_pass(length_, backend_.device());
    std::vector<int32_t> padded(text.begin(), text.end());
    padded.resize(rows);
    tokens_ = upload(padded, backend_.device());
    packing_ = ops::packing_of({length_, rows - length_}, backend_.device());
    const Tensor states = head.target().forward(tokens_, packing_, {.final_hidden = true}).final_hidden;
    outputs_ = head.forward(states, tokens_.roll(-1), packing_.positions, *this);
  }

  /// Positions past the text's end give its last token.
  Tensor tokens_at(const Tensor& positions) const { return tokens_.index_select(0, positions.clamp_max(length_ - 1)); }
  const Tensor& outputs() const { return outputs_; }
  const ops::KeyValues& key_values() const { return key_values_; }

  ops::Activation attend(int64_t /*layer*/, const Tensor& q, const Tensor& k, const Tensor& v,
                         const ops::AttentionPattern& pattern, ops::Scaling scaling) override {
    key_values_ = {k, v};
    return ops::causal_attention(backend_, q, k, v, packing_, pattern, scaling);
  }

 private:
  const ops::Backend& backend_;
  int64_t length_;
  Tensor tokens_;
  ops::Packing packing_;
  ops::KeyValues key_values_;
  Tensor outputs_;
};

/// The rounds that start at anchors [first, end), side by side. On a GPU the last is repeated, as padding.
class Drafting final : public AttentionMixer {
 public:
  Drafting(const MtpHead& head, const TextPass& text, int64_t first, int64_t end)
      : head_(head),
        text_(text),
        seen_{text.key_values().keys.slice(0, 0, end - 1), text.key_values().values.slice(0, 0, end - 1)} {
    const at::TensorOptions options = text.outputs().options().dtype(at::kInt);
    positions_ = at::arange(padded_pass(end - first, options.device()), options).add_(first).clamp_max_(end - 1);
    visible_ = at::arange(end - 1, options) < positions_.unsqueeze(1);
  }

  /// The logits of each round's next draft. -> [rounds, V]
  Tensor draft() {
    outputs_ = outputs_.defined() ? head_.forward(outputs_, written(), positions_ - 1, *this)
                                  : text_.outputs().index_select(0, positions_ - 1);
    positions_ = positions_ + 1;
    return head_.target().logits(outputs_);
  }

  /// What the target wrote in the place of the last draft. -> [rounds]
  Tensor written() const { return text_.tokens_at(positions_); }

  ops::Activation attend(int64_t /*layer*/, const Tensor& q, const Tensor& k, const Tensor& v,
                         const ops::AttentionPattern& /*pattern*/, ops::Scaling /*scaling*/) override {
    seen_ = {at::cat({seen_.keys, k}), at::cat({seen_.values, v})};
    visible_ = at::cat({visible_, at::eye(q.size(0), visible_.options())}, 1);
    const auto by_head = [](const Tensor& tokens) { return tokens.transpose(0, 1).unsqueeze(0); };
    return at::scaled_dot_product_attention(by_head(q), by_head(seen_.keys), by_head(seen_.values), visible_, 0,
                                            /*is_causal=*/false, {}, /*enable_gqa=*/true)[0]
        .transpose(0, 1)
        .contiguous()
        .flatten(1);
  }

 private:
  const MtpHead& head_;
  const TextPass& text_;
  ops::KeyValues seen_;  // the text's, and then those of each draft of all rounds
  Tensor visible_;       // [rounds, seen] bool
  Tensor positions_;     // [rounds] int32, of the last draft, or at first of the anchor
  Tensor outputs_;       // [rounds, H], which gave the last draft
};

}  // namespace

std::vector<int32_t> accepted_by_mtp(const MtpHead& head, Tokens text, int64_t reply_start, int64_t drafts) {
  const TextPass pass(head, text);
  const int64_t anchors_end = std::ssize(text) - 1;
  require(pass.outputs().slice(0, 0, anchors_end).isfinite().all().item<bool>(),
          "Its states are infinite or NaN. Check the tensors named mtp.*.");
  std::vector<int32_t> counts;
  for (int64_t first = reply_start; first < anchors_end; first += kAnchorsAtOnce) {
    const int64_t end = std::min(first + kAnchorsAtOnce, anchors_end);
    Drafting rounds(head, pass, first, end);
    Tensor accepted = at::zeros_like(rounds.written());
    for (int64_t draft = 0; draft < drafts && accepted.max().item<int64_t>() == draft; ++draft) {
      const Tensor guesses = ops::greedy(*head.target().backend(), rounds.draft());
      accepted += (accepted == draft) & (guesses == rounds.written());
    }
    accepted = accepted.cpu();
    std::copy_n(accepted.const_data_ptr<int32_t>(), end - first, std::back_inserter(counts));
  }
  return counts;
}

Tensor mtp_logits(const MtpHead& head, Tokens text, int64_t reply_start, int64_t drafts) {
  const TextPass pass(head, text);
  const int64_t end = std::ssize(text) - 1;
  Drafting rounds(head, pass, reply_start, end);
  std::vector<Tensor> logits(drafts);
  std::ranges::generate(logits, [&] { return rounds.draft().narrow(0, 0, end - reply_start); });
  return at::stack(logits, 1);
}

}  // namespace blockdraft
