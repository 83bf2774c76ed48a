#include "tools/trace.h"

#include <ATen/ops/tensor.h>
#include <ATen/ops/zeros.h>

#include "drafter/backward.h"

namespace blockdraft {
namespace {

constexpr int64_t kHeadRows = 1024;

void require_below(int64_t bound, const std::vector<int64_t>& values, const char* flag, const char* range) {
  for (const int64_t value : values) {
    require(value >= 0 && value < bound, flag, " holds ", value, ", but ", range, " 0 to ", bound - 1, ".");
  }
}

void add_gradients(NamedTensors& values, const Drafter& drafter, const DrafterBatch& batch,
                   const TraceRequest& request) {
  const DrafterConfig& config = drafter.config();
  const at::TensorOptions fp32 = drafter.backend().tensor_options().dtype(at::kFloat);
  const Buckets sums = allocate_buckets(config, fp32);
  DrafterGradients gradients = view_gradients(config, sums, /*empty=*/true);
  const Tensor totals = at::zeros({kTotalCount}, fp32);
  const Loss loss{parse_loss_mix(request.loss), default_gamma(config.block_size), request.dpace,
                  drafter.variant().needs_teacher()};
  forward_backward(drafter, Objective(drafter, loss, kHeadRows), batch,
                   request.chunk_anchors.value_or(batch.blocks.count()), gradients, totals);
  values["loss_weight"] = totals[kWeight];
  values["loss"] = totals[kWeightedLoss].div(totals[kWeight]);
  for (const auto& [name, sum] : view_by_name(config, sums)) values["grad." + name] = sum.div(totals[kWeight]);
}

}  // namespace

NamedTensors trace(const Target& target, const Drafter* drafter, const TraceRequest& request) {
  const ops::Backend& backend = *target.backend();
  const c10::DeviceGuard guard(backend.device());
  const TokenRows checked = TokenRows::copy_of(request.rows, target.config().vocabulary, "--tokens");
  PackedRows rows;
  for (int64_t row = 0; row < checked.size(); ++row) rows.append(checked.read(row));
  require(!rows.tokens.empty(), "--tokens is empty.");
  require_below(target.config().layers, request.taps, "--taps", "the target's layers are");
  require_below(std::ssize(rows.tokens), request.anchors, "--anchors", "the tokens' positions are");
  require((drafter != nullptr) != request.anchors.empty(), "--drafter and --anchors go together.");
  require(drafter != nullptr || !request.gradients, "--gradients needs --drafter.");
  require(!request.gradients || !drafter->vocabulary().head.bias.defined(),
          "--gradients cannot take a drafter with a reduced vocabulary, since training widens it.");

  std::vector<int32_t> ascending(request.anchors.begin(), request.anchors.end());
  std::ranges::sort(ascending);
  const DrafterConfig config = drafter ? drafter->config() : DrafterConfig{.block_size = 1};
  const BatchTables tables =
      make_tables(rows, ascending, config.block_size, config.mask_token, backend.device(), config.shifted());
  const std::vector<int64_t>& taps = request.taps.empty() ? config.taps : request.taps;
  const TargetOutput output = target.forward(tables.tokens, tables.packing, {.taps = taps, .final_hidden = true});
  NamedTensors values{{"target_logits", target.logits(output.final_hidden)}};
  if (!taps.empty()) values["taps"] = output.taps;

  if (drafter) {
    DrafterBatch batch = drafter_batch(
        config, tables,
        taps == config.taps ? output.taps : target.forward(tables.tokens, tables.packing, {config.taps}).taps);
    batch.teacher = output.final_hidden;
    const Tensor hidden = drafter->draft(batch.blocks, drafter->encode(batch.features, batch.positions));
    std::vector<int64_t> order(ascending.size());
    std::ranges::transform(request.anchors, order.begin(), [&](int64_t anchor) {
      return std::ranges::lower_bound(ascending, anchor) - ascending.begin();
    });
    values["draft_logits"] =
        drafter->head_logits(hidden).unflatten(0, {-1, config.block_size}).cpu().index_select(0, at::tensor(order));
    if (request.gradients) add_gradients(values, *drafter, batch, request);
  }
  for (auto& [name, value] : values) value = value.to(at::kCPU, at::kFloat).contiguous();
  return values;
}

}  // namespace blockdraft
