#include "eval/replay.h"

#include <algorithm>

#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/full.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/tensor.h>
#include <ATen/ops/where.h>
#include <ATen/ops/zeros_like.h>

#include "generate/decoder.h"
#include "ops/decode/draft_tree.h"

namespace blockdraft {
namespace {

/// Slots drafted at once, each of which has a row of logits.
constexpr int64_t kGpuSlots = 2048;
constexpr int64_t kCpuSlots = 256;

/// anchors [S] int32 -> logits [S * drafts, V].
Tensor draft_at(const Drafter& drafter, const Tensor& text, const std::vector<ops::KeyValues>& context,
                const Tensor& anchors) {
  const int64_t size = drafter.config().block_size;
  const Tensor slots = at::arange(size, anchors.options());
  const Blocks blocks{
      .tokens =
          at::where(slots == 0, text.index_select(0, anchors).unsqueeze(1), drafter.config().mask_token).flatten(),
      .positions = (anchors.unsqueeze(1) + slots).flatten(),
      .anchors = {.indices = anchors, .row_starts = at::zeros_like(anchors), .block_size = size}};
  return drafter.logits(drafter.draft(blocks, context), blocks.anchor_tokens());
}

/// How many of the tokens after each anchor its draft holds, under each budget: [budgets, S]. The text goes on with
/// a block of -1. A smaller tree is a prefix of the largest, so one walk answers for all.
Tensor count_accepted(const ops::Backend& backend, const Tensor& text, const Tensor& anchors, const Tensor& logits,
                      std::span<const int64_t> budgets) {
  const auto following = [&](const Tensor& depths) {
    return text.index_select(0, (anchors.unsqueeze(1) + depths + 1).flatten());
  };
  Tensor walked;
  if (const int64_t largest = std::ranges::max(budgets); largest != kChain) {
    const ops::Tree tree = ops::grow_tree(backend, text.index_select(0, anchors), logits, largest);
    walked = ops::walk_tree(backend, tree, following(tree.depths)).paths;
  }
  const Tensor levels = at::arange(logits.size(0) / anchors.size(0), anchors.options());
  const Tensor hits = (ops::greedy(backend, logits) == following(levels)).view({anchors.size(0), -1});
  std::vector<Tensor> counts;
  for (const int64_t budget : budgets) {
    counts.push_back((budget == kChain ? hits.cumprod(1) : (walked > 0) & (walked <= budget)).sum(1));
  }
  return at::stack(counts);
}

}  // namespace

std::vector<std::vector<int32_t>> replay_budgets(const Target& target, const Drafter& drafter, Tokens text,
                                                 int64_t reply_start, std::span<const int64_t> budgets) {
  const ops::Backend& backend = drafter.backend();
  const auto length = std::ssize(text);
  std::vector<std::vector<int32_t>> rounds(budgets.size());
  if (reply_start + 1 >= length) return rounds;

  const auto padded = [&](int64_t size) { return padded_pass(size, backend.device()); };
  const int64_t block_size = drafter.config().block_size;
  std::vector<int32_t> extended(text.begin(), text.end());
  extended.resize(padded(length) + drafter.config().drafts() + 1, -1);
  const Tensor tokens = at::tensor(extended, at::kInt).to(backend.device());
  const ops::Packing packing = ops::packing_of({padded(length)}, backend.device());
  const Tensor taps =
      target.forward(tokens.narrow(0, 0, padded(length)).clamp_min(0), packing, {drafter.config().taps}).taps;
  const std::vector<ops::KeyValues> context = drafter.encode(taps, packing.positions);

  const int64_t at_once = (backend.device().is_cuda() ? kGpuSlots : kCpuSlots) / block_size;
  std::vector<Tensor> parts;
  for (int64_t first = reply_start; first + 1 < length; first += at_once) {
    const int64_t count = std::min(at_once, padded(length - 1 - first));
    const Tensor anchors = at::arange(first, first + count, tokens.options()).clamp_max(length - 1);
    parts.push_back(count_accepted(backend, tokens, anchors, draft_at(drafter, tokens, context, anchors), budgets));
  }
  const Tensor on_host = at::cat(parts, 1).cpu();
  const auto accepted = on_host.accessor<int64_t, 2>();
  for (int64_t i = 0; i < std::ssize(budgets); ++i) {
    rounds[i] = replay_rounds(reply_start, length, [&](int64_t anchor) { return accepted[i][anchor - reply_start]; });
  }
  return rounds;
}

}  // namespace blockdraft
