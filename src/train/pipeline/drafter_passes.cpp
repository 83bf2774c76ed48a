#include "train/pipeline/drafter_passes.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>

#include "base/transfer.h"

namespace blockdraft {

DrafterPasses::DrafterPasses(const Recipe& recipe, const Plan& plan, const BatchShape& capacity, Drafter drafter,
                 const Optimizer& optimizer)
    : plan_(plan),
      optimizer_(optimizer),
      drafter_(std::move(drafter)),
      objective_(drafter_, recipe.loss, plan.head_rows),
      table_storage_(at::empty({capacity.buffer_size()}, drafter_.backend().tensor_options().dtype(at::kInt))),
      features_(at::zeros({capacity.tokens, recipe.readout_width()}, drafter_.backend().tensor_options())),
      guesses_(table_storage_.new_empty({capacity.anchors, capacity.drafts()})),
      first_lesson_(learning(/*first_of_step=*/true)),
      later_lesson_(learning(/*first_of_step=*/false)),
      guessing_([this](const Graph::Pause& /*pause*/) { fill_guesses(); }) {}

void DrafterPasses::load_tables(const BatchTables& tables) {
  tables_ = {table_storage_, tables.shape};
  copy_on(current_stream(features_.device()), tables_.buffer, tables.buffer);
}

void DrafterPasses::load_features(const Tensor& features) { features_.narrow(0, 0, features.size(0)).copy_(features); }

// The context's bucket is needed before the pass and ready after it, so only the layers' buckets pause the graph: with
// their number on the way up, and with its negative on the way down.
void DrafterPasses::learn(bool first_of_step, const BucketHooks& hooks) const {
  hooks.need_weights(kContextBucket);
  (first_of_step ? first_lesson_ : later_lesson_)[tables_.shape].run(
      [&](int label) { label > 0 ? hooks.need_weights(label) : hooks.gradient_ready(-label); });
  hooks.gradient_ready(kContextBucket);
}

Graph::Work DrafterPasses::learning(bool first_of_step) const {
  return [this, first_of_step](const Graph::Pause& pause) {
    const auto pause_at_layers = [&](int sign) {
      return [&pause, sign](int bucket) {
        if (bucket != kContextBucket) pause(sign * bucket);
      };
    };
    DrafterGradients gradients = view_gradients(drafter_.config(), optimizer_.gradients(), first_of_step);
    blockdraft::learn(drafter_, objective_, lesson(), plan_.chunk_anchors, gradients, optimizer_.totals(),
                      {.need_weights = pause_at_layers(1), .gradient_ready = pause_at_layers(-1)});
  };
}

Tensor DrafterPasses::guess() const {
  guessing_.run();
  return guesses_.narrow(0, 0, tables_.shape.anchors).cpu();
}

void DrafterPasses::fill_guesses() const {
  const DrafterBatch inputs = lesson();
  const auto context = drafter_.encode(inputs.features, inputs.positions);
  for (int64_t first = 0; first < inputs.blocks.count(); first += plan_.chunk_anchors) {
    const Blocks blocks = inputs.blocks.slice(first, std::min(plan_.chunk_anchors, inputs.blocks.count() - first));
    const Tensor best = drafter_.guess(drafter_.draft(blocks, context), blocks.anchor_tokens(), plan_.head_rows);
    guesses_.narrow(0, first, blocks.count()).view(-1).copy_(best);
  }
}

void DrafterPasses::run_each(const Passes& passes) {
  load_tables(blank_tables(passes.shape));
  first_lesson_[passes.shape].run();
  if (passes.accumulates) later_lesson_[passes.shape].run();
  if (passes.guesses) guessing_.run();
}

void DrafterPasses::capture(const Passes& passes, GraphPool pool) {
  load_tables(blank_tables(passes.shape));
  first_lesson_.capture(passes.shape, pool);
  if (passes.accumulates) later_lesson_.capture(passes.shape, pool);
  if (passes.guesses) guessing_.capture(pool);
}

DrafterBatch DrafterPasses::lesson() const {
  return drafter_batch(drafter_.config(), tables_, features_.narrow(0, 0, tables_.shape.tokens));
}

}  // namespace blockdraft
