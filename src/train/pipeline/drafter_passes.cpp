#include "train/pipeline/drafter_passes.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/mul.h>
#include <ATen/ops/zeros.h>

#include "base/transfer.h"
#include "eval/replay.h"
#include "generate/decoder.h"

namespace blockdraft {

DrafterPasses::DrafterPasses(const RunConfig& config, const Plan& plan, const BatchShape& capacity, Drafter drafter,
                             const Optimizer& optimizer, const FeatureScales& scales)
    : plan_(plan),
      optimizer_(optimizer),
      drafter_(std::move(drafter)),
      objective_(drafter_, config.loss, plan.head_rows),
      table_storage_(at::empty({std::max(capacity.buffer_size(), config.long_shape().buffer_size())},
                               drafter_.backend().tensor_options().dtype(at::kInt))),
      features_(at::zeros({capacity.tokens, config.feature_width()}, drafter_.backend().tensor_options())),
      feature_multipliers_(scales.multipliers(features_.size(1), features_.options())),
      accepted_(table_storage_.new_empty({std::max(capacity.anchors, config.long_shape().anchors)})),
      first_of_step_(training_work(/*first_of_step=*/true)),
      later_in_step_(training_work(/*first_of_step=*/false)),
      evaluation_([this](const Graph::Pause& /*pause*/) { fill_accepted(); }) {}

void DrafterPasses::load_tables(const BatchTables& tables) {
  tables_ = {table_storage_, tables.shape};
  copy_on(current_stream(features_.device()), tables_.buffer, tables.buffer);
}

void DrafterPasses::load_features(const Tensor& features, bool in_place) {
  long_features_ = in_place ? features : Tensor();
  Tensor filled = in_place ? features : features_.narrow(0, 0, features.size(0));
  at::mul_out(filled, features, feature_multipliers_);
}

// The two stretches can overlap, so each part goes through `features_`.
void DrafterPasses::move_features(int64_t from, int64_t to, int64_t count) const {
  for (int64_t done = 0; done < count; done += features_.size(0)) {
    const int64_t size = std::min(features_.size(0), count - done);
    long_features_.narrow(0, to + done, size)
        .copy_(features_.narrow(0, 0, size).copy_(long_features_.narrow(0, from + done, size)));
  }
}

// Hooks cannot run inside a graph, so the graph pauses for them. A pause's label says which hook is due: b for
// need_weights(b), and -b for gradient_ready(b). Those of the context's bucket, 0, come before and after the whole
// graph.
void DrafterPasses::forward_backward(bool first_of_step, const BucketHooks& hooks) const {
  hooks.need_weights(kContextBucket);
  const Graph::Pause on_pause = [&](int label) {
    label > 0 ? hooks.need_weights(label) : hooks.gradient_ready(-label);
  };
  if (is_long()) {
    training_work(first_of_step)(on_pause);
  } else {
    (first_of_step ? first_of_step_ : later_in_step_)[tables_.shape].run(on_pause);
  }
  hooks.gradient_ready(kContextBucket);
}

Graph::Work DrafterPasses::training_work(bool first_of_step) const {
  return [this, first_of_step](const Graph::Pause& pause) {
    const auto pause_at_layers = [&](int sign) {
      return [&pause, sign](int bucket) {
        if (bucket != kContextBucket) pause(sign * bucket);
      };
    };
    DrafterGradients gradients = view_gradients(drafter_.config(), optimizer_.gradients(), first_of_step);
    blockdraft::forward_backward(drafter_, objective_, loaded_batch(), plan_.chunk_anchors, gradients,
                                 optimizer_.totals(),
                                 {.need_weights = pause_at_layers(1), .gradient_ready = pause_at_layers(-1)});
  };
}

Tensor DrafterPasses::count_accepted() const {
  is_long() ? fill_accepted() : evaluation_.run();
  return accepted_.narrow(0, 0, tables_.shape.anchors).cpu();
}

void DrafterPasses::fill_accepted() const {
  const Tensor counts =
      accepted_drafts(drafter_, loaded_batch(), std::array{kChain}, {plan_.chunk_anchors, plan_.head_rows});
  accepted_.narrow(0, 0, counts.size(1)).copy_(counts[0]);
}

void DrafterPasses::run_each(const Passes& passes) {
  long_features_.reset();
  load_tables(blank_tables(passes.shape));
  const bool is_first_time = warmed_up_.insert(passes.shape).second;
  const auto run = [&](const Graph& graph) {
    // An activation could split the block that the teacher's last logits left, and its next ones would need another.
    if (is_first_time) release_cached_memory(features_.device());
    graph.run();
  };
  run(first_of_step_[passes.shape]);
  if (passes.accumulates) run(later_in_step_[passes.shape]);
  if (passes.evaluates) run(evaluation_);
}

void DrafterPasses::capture(const Passes& passes, GraphPool pool) {
  load_tables(blank_tables(passes.shape));
  first_of_step_.capture(passes.shape, pool);
  if (passes.accumulates) later_in_step_.capture(passes.shape, pool);
  if (passes.evaluates) evaluation_.capture(pool);
}

DrafterBatch DrafterPasses::loaded_batch() const {
  return drafter_batch(drafter_.config(), tables_,
                       (is_long() ? long_features_ : features_).narrow(0, 0, tables_.shape.tokens));
}

}  // namespace blockdraft
