#include "train/plan/shapes.h"

#include <numeric>
#include <ranges>
#include <set>

#include "base/arithmetic.h"
#include "drafter/cost.h"
#include "drafter/objective.h"
#include "ops/gemm/gemm.h"

namespace blockdraft {
namespace {

constexpr int64_t kSampledBatches = 64;
constexpr size_t kMostSmallerShapes = 3;  // of each kind
constexpr double kLeastSaving = 0.01;     // that is worth a shape's tuning and capture
constexpr int64_t kAnchorGrain = 16;

bool holds(const BatchShape& shape, const BatchShape& need) {
  return shape.tokens >= need.tokens && shape.anchors >= need.anchors && shape.head.labels >= need.head.labels &&
         shape.head.positions >= need.head.positions;
}

BatchShape enclosing(BatchShape shape, const BatchShape& need) {
  shape.tokens = std::max(shape.tokens, need.tokens);
  shape.anchors = std::max(shape.anchors, need.anchors);
  shape.head = {std::max(shape.head.labels, need.head.labels), std::max(shape.head.positions, need.head.positions)};
  return shape;
}

BatchShape with_tokens(BatchShape shape, int64_t tokens) {
  shape.tokens = tokens;
  return shape;
}

/// Chooses a few shapes for batches that need `needs`, in ascending order and ending with `capacity`. With the needs
/// sorted by cost, candidate i is the least shape that holds the first i + 1. Greedily, the candidate that saves most
/// is added, until the saving is small.
std::vector<BatchShape> few_shapes(std::vector<BatchShape> needs, const BatchShape& capacity,
                                   const std::function<double(const BatchShape&)>& cost_of) {
  std::ranges::stable_sort(needs, {}, cost_of);
  std::vector<BatchShape> candidates;
  std::partial_sum(needs.begin(), needs.end(), std::back_inserter(candidates), enclosing);
  std::vector<double> paid(needs.size(), cost_of(capacity));  // by each need, with the shapes chosen so far
  const auto saving = [&](size_t place) {
    const double cost = cost_of(candidates[place]);
    double saved = 0;
    for (const double before : std::span(paid).first(place + 1)) saved += std::max(before - cost, 0.0);
    return saved;
  };

  std::set<BatchShape> chosen{capacity};
  while (chosen.size() <= kMostSmallerShapes) {
    const size_t best = std::ranges::max(std::views::iota(size_t{0}, needs.size()), {}, saving);
    if (saving(best) < kLeastSaving * std::reduce(paid.begin(), paid.end())) break;
    chosen.insert(candidates[best]);
    for (double& cost : std::span(paid).first(best + 1)) cost = std::min(cost, cost_of(candidates[best]));
  }
  return {chosen.begin(), chosen.end()};
}

}  // namespace

Shapes::Shapes(const RunConfig& config, const Plan& plan, const Dataset& data, const BatchShape& capacity, bool fixed)
    : config_(config), chunk_blocks_(plan.chunk_anchors), head_blocks_(config.drafter.blocks_in(plan.head_rows)) {
  if (!fixed) return;
  for (int64_t index = 0; index < kSampledBatches; ++index) {
    const BatchShape least = data.is_long(index) ? capacity : least_for(data.micro_batch(index));
    by_tokens_.push_back(with_tokens(capacity, std::min(round_up(least.tokens, ops::kRowGrain), capacity.tokens)));
    BatchShape& blocks = by_blocks_.emplace_back(capacity);
    blocks.anchors = std::min(round_up(least.anchors, kAnchorGrain), capacity.anchors);
    if (data.is_long(index)) continue;
    blocks.head.labels = round_up(least.head.labels, ops::kRowGrain);
    if (config.loss.needs_teacher()) blocks.head.positions = round_up(least.head.positions, ops::kRowGrain);
  }
  by_tokens_ = few_shapes(by_tokens_, capacity, [](const BatchShape& one) { return static_cast<double>(one.tokens); });
  by_blocks_ = few_shapes(by_blocks_, capacity, std::bind_front(&Shapes::cost_of, this));
}

BatchShape Shapes::for_training(const MicroBatch& batch) const {
  if (!batch.branches.empty() || (is_long(batch.rows) && !by_tokens_.empty())) {
    return config_.long_shape(std::ssize(batch.rows.tokens), std::ssize(batch.anchors));
  }
  if (by_tokens_.empty()) {
    BatchShape own = for_evaluation(batch.rows, std::ssize(batch.anchors));
    own.head = {HeadCapacity::kCounted, HeadCapacity::kCounted};
    return own;
  }
  const BatchShape least = least_for(batch);
  const auto first_of = [&](const std::vector<BatchShape>& shapes) {
    return *std::ranges::find_if(shapes, [&](const BatchShape& shape) { return holds(shape, least); });
  };
  return with_tokens(first_of(by_blocks_), first_of(by_tokens_).tokens);
}

BatchShape Shapes::for_evaluation(const PackedRows& rows, int64_t anchors) const {
  if (is_long(rows)) return config_.long_shape(std::ssize(rows.tokens), anchors);
  const DrafterConfig& drafter = config_.drafter;
  return by_tokens_.empty() ? BatchShape::fitting(rows, anchors, drafter.block_size, drafter.shifted())
                            : by_tokens_.back();
}

std::vector<BatchShape> Shapes::all() const {
  if (by_blocks_.empty()) return lengths();
  std::vector<BatchShape> shapes;
  for (const BatchShape& length : lengths()) {
    for (const BatchShape& blocks : by_blocks_ | std::views::reverse)
      shapes.push_back(with_tokens(blocks, length.tokens));
  }
  return shapes;
}

std::vector<BatchShape> Shapes::lengths() const {
  if (by_tokens_.empty()) return {for_evaluation({}, 0)};
  return {by_tokens_.rbegin(), by_tokens_.rend()};
}

BatchShape Shapes::least_for(const MicroBatch& batch) const {
  const DrafterConfig& drafter = config_.drafter;
  BatchTables tables =
      make_tables(batch.rows, batch.anchors, drafter.block_size, drafter.mask_token, at::kCPU, drafter.shifted());
  tables.shape.head = head_capacity(tables, chunk_blocks_, head_blocks_);
  return tables.shape;
}

double Shapes::cost_of(const BatchShape& shape) const {
  const DrafterConfig& drafter = config_.drafter;
  const int64_t slots = shape.anchors * drafter.drafts();
  const int64_t head_chunks = ceil_div(shape.anchors, std::min(chunk_blocks_, head_blocks_));
  const int64_t spared = std::max<int64_t>(slots - head_chunks * shape.head.labels, 0);
  const int64_t teacher_rows =
      config_.loss.needs_teacher() ? std::min(slots, head_chunks * std::min(shape.head.positions, shape.tokens)) : 0;
  return drafter_cost(drafter, 2, {shape.tokens, shape.anchors}).gemm_flops +
         static_cast<double>((2 * teacher_rows - 4 * spared) * drafter.vocabulary * drafter.hidden);
}

}  // namespace blockdraft
