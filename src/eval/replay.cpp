#include "eval/replay.h"

#include <algorithm>

#include <ATen/TensorOperators.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/stack.h>

#include "generate/decoder.h"
#include "ops/decode/draft_tree.h"

namespace blockdraft {
namespace {

/// Slots drafted at once, each of which has a row of logits.
constexpr int64_t kGpuSlots = 2048;
constexpr int64_t kCpuSlots = 256;

/// guesses [blocks * drafts] -> [blocks].
Tensor accepted_by_chain(const Tensor& guesses, const Tensor& labels) {
  return (guesses.view_as(labels) == labels).cumprod(1).sum(1);
}

/// A smaller tree is a prefix of the largest, so one walk through that answers for all budgets.
Tensor accepted_by_trees(const ops::Backend& backend, const Tensor& anchors, const Tensor& logits, const Tensor& labels,
                         std::span<const int64_t> budgets) {
  const ops::Tree tree = ops::grow_tree(backend, anchors, logits, std::ranges::max(budgets));
  // What the target wrote after each node. The deepest nodes have no children, so theirs does not matter.
  const Tensor choices = at::constant_pad_nd(labels, {0, 1}, -1).gather(1, tree.depths.to(at::kLong));
  const Tensor path = ops::walk_tree(backend, tree, choices.flatten()).paths;
  std::vector<Tensor> counts;
  for (const int64_t budget : budgets) {
    counts.push_back(budget == kChain ? accepted_by_chain(ops::greedy(backend, logits), labels)
                                      : ((path > 0) & (path <= budget)).sum(1));
  }
  return at::stack(counts);
}

/// On `device`, with a block at each of `anchors`, and blank ones up to `capacity`.
BatchTables padded_tables(const DrafterConfig& config, const PackedRows& row, std::span<const int32_t> anchors,
                          int64_t capacity, at::Device device) {
  BatchShape shape = BatchShape::fitting(row, capacity, config.block_size, config.shifted());
  shape.tokens = padded_pass(shape.tokens, device);
  const BatchTables on_host = blank_tables(shape);
  on_host.fill(row, anchors, config.mask_token);
  return {on_host.buffer.to(device), shape};
}

}  // namespace

Tensor accepted_drafts(const Drafter& drafter, const DrafterBatch& batch, std::span<const int64_t> budgets,
                       const ReplayChunks& chunks) {
  const std::vector<ops::KeyValues> context = drafter.encode(batch.features, batch.positions);
  std::vector<Tensor> counts;
  for (int64_t first = 0; first < batch.blocks.count(); first += chunks.blocks) {
    const Blocks blocks = batch.blocks.slice(first, std::min(chunks.blocks, batch.blocks.count() - first));
    const Tensor labels = batch.labels.narrow(0, first, blocks.count());
    const Tensor anchors = blocks.anchor_tokens();
    const Tensor hidden = drafter.draft(blocks, context);
    counts.push_back(
        std::ranges::max(budgets) == kChain
            ? accepted_by_chain(drafter.guess(hidden, anchors, chunks.head_rows), labels)
                  .expand({std::ssize(budgets), -1})
            : accepted_by_trees(drafter.backend(), anchors, drafter.logits(hidden, anchors), labels, budgets));
  }
  return at::cat(counts, 1).to(at::kInt);
}

Tensor row_features(const Target& target, const DrafterConfig& config, const PackedRows& row) {
  const BatchTables tables = padded_tables(config, row, {}, 0, target.backend()->device());
  return target.forward(tables.tokens, tables.packing, {config.taps}).taps;
}

Tensor accepted_drafts(const Drafter& drafter, const PackedRows& row, const Tensor& features,
                       std::span<const int64_t> budgets) {
  const at::Device device = drafter.backend().device();
  const DrafterConfig& config = drafter.config();
  const int64_t slots = device.is_cuda() ? kGpuSlots : kCpuSlots;
  const int64_t chunk = slots / config.block_size;
  const int64_t anchors = std::ssize(row.candidates);

  const int64_t last = anchors % chunk;
  const int64_t padding = last > 0 ? std::min(chunk, padded_pass(last, device)) - last : 0;
  const BatchTables tables = padded_tables(config, row, row.candidates, anchors + padding, device);
  return accepted_drafts(drafter, drafter_batch(config, tables, features), budgets, {chunk, slots})
      .narrow(1, 0, anchors)
      .cpu();
}

}  // namespace blockdraft
