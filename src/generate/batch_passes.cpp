#include "generate/batch_passes.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/zeros.h>

#include "base/arithmetic.h"
#include "base/transfer.h"
#include "ops/decode/draft_tree.h"
#include "ops/gemm/gemm.h"

namespace blockdraft {
namespace {

/// [rows] bool. A hidden state that is not finite spoils every logit, so one is enough to look at.
Tensor has_failed(const Tensor& logits) { return logits.select(1, 0).isfinite().logical_not(); }

}  // namespace

BatchPasses::BatchPasses(const Target& target, const Drafter* drafter, const CacheSize& size, const Sampling& sampling,
                         std::mutex& exclusive)
    : backend_(*target.backend()),
      stage_backends_(target.backends()),
      state_shape_(target.config().delta_shape()),
      sampling_(sampling),
      exclusive_(exclusive),
      target_(target, size, drafter != nullptr ? drafter->config().taps : std::vector<int64_t>()),
      fields_(at::zeros({kFields, size.sequences}, backend_.tensor_options().dtype(at::kLong))),
      tokens_(fields_.new_zeros({size.sequences}, at::kInt)),
      lengths_(tokens_.clone()),
      emitted_(tokens_.new_zeros({size.sequences, ops::kPathLength})),
      roots_(ops::chain(size.sequences, 1, backend_.device())),
      pool_(new_graph_pool(backend_.device())) {
  if (drafter == nullptr) return;
  drafter_.emplace(*drafter, size);
  chains_ = ops::chain(size.sequences, drafter->config().drafts() + 1, backend_.device());
}

void BatchPasses::map_page(bool sliding, int32_t place, int64_t index, int32_t page) {
  changed_pages_.at(sliding)[place * target_.page_table().size(1) + index] = page;
}

void BatchPasses::copy_page(bool sliding, int32_t from, int32_t to) const {
  const auto copy = [&](const Tensor& cache) { cache.select(2, to).copy_(cache.select(2, from)); };
  for (const StageCaches& caches : target_.stages()) copy(caches.layers(sliding).key_values);
  if (drafter_ && !sliding) copy(drafter_->key_values());
}

void BatchPasses::copy_state(int64_t from, int64_t to) const {
  for (const StageCaches& caches : target_.stages()) caches.delta.copy(from, to);
}

void BatchPasses::settle_state(int64_t place, int64_t count) const {
  for (const StageCaches& caches : target_.stages()) caches.delta.settle(place, count);
}

int64_t BatchPasses::step_size(int64_t count) const {
  if (!backend_.device().is_cuda()) return count;
  return std::min({padded_size(count), round_up(count, ops::kRowGrain), tokens_.size(0)});
}

Tensor BatchPasses::prefill(const std::vector<PassRow>& rows, std::span<const Chunk> chunks) {
  load(rows, std::ssize(rows));
  const int64_t stepping = std::ssize(rows) - std::ssize(chunks);
  const Prefilled prefilled =
      target_.prefill(chunks, stepping > 0 ? std::optional(plain_step(stepping)) : std::nullopt);
  if (drafter_) drafter_->remember(prefilled.taps, prefilled.tokens);
  choose(prefilled.logits, prefilled.last);
  return emitted_.narrow(0, 0, std::ssize(rows)).narrow(1, 0, 1);
}

Tensor BatchPasses::step(const std::vector<PassRow>& rows, bool speculates) {
  const int64_t size = step_size(std::ssize(rows));
  load(rows, size);
  const auto work = [this, size, speculates](const Graph::Switch& on_switch) {
    speculates ? run_speculative(size, on_switch) : run_plain(size, on_switch);
  };
  LazyGraph& graph = steps_.try_emplace({size, speculates}, stage_backends_, pool_, work).first->second;
  std::unique_lock alone(exclusive_, std::defer_lock);
  if (backend_.device().is_cuda() && !graph.is_set_up()) alone.lock();
  if (graph.captures_next()) release_cached_memory(backend_.device());  // a capture cannot free what prefills left
  graph.run();
  return emitted_.narrow(0, 0, std::ssize(rows)).narrow(1, 0, speculates ? chains_.width() : 1);
}

/// The rows up to `size` are padding, in place 0.
void BatchPasses::load(const std::vector<PassRow>& rows, int64_t size) {
  const at::Device device = backend_.device();
  std::vector<int64_t> values(kFields * size);
  for (int64_t row = 0; row < size; ++row) {
    const PassRow own = row < std::ssize(rows) ? rows[row] : PassRow{.deferred = ops::kPaddingRow};
    values[kPlace * size + row] = own.place;
    values[kDeferred * size + row] = own.deferred;
    values[kKey * size + row] = own.key;
  }
  fields_.narrow(1, 0, size).copy_(upload(values, device).view({kFields, size}));
  for (const bool sliding : {false, true}) update_page_table(sliding);
}

void BatchPasses::update_page_table(bool sliding) {
  if (changed_pages_.at(sliding).empty()) return;
  std::vector<int64_t> entries;
  std::vector<int32_t> pages;
  for (const auto& [entry, page] : std::exchange(changed_pages_.at(sliding), {})) {
    entries.push_back(entry);
    pages.push_back(page);
  }
  for (const StageCaches& caches : target_.stages()) {
    const at::Device device = caches.backend.device();
    caches.layers(sliding).page_table.view(-1).index_copy_(0, upload(entries, device), upload(pages, device));
  }
}

ops::Step BatchPasses::plain_step(int64_t size) const {
  const Tensor places = field(kPlace, size);
  const ops::Tree roots = roots_.first(size);
  return {.places = {places.to(at::kInt), lengths_.index_select(0, places), target_.page_table()},
          .tree = {tokens_.index_select(0, places).unsqueeze(1), roots.depths, roots.paths},
          .deferred = field(kDeferred, size).to(at::kInt)};
}

void BatchPasses::run_plain(int64_t size, const Graph::Switch& on_switch) {
  const ops::Step step = plain_step(size);
  const Stepped stepped = target_.step(step, on_switch);
  if (drafter_) drafter_->remember(stepped.taps, step.places);
  choose(stepped.logits, step.places);
}

void BatchPasses::run_speculative(int64_t size, const Graph::Switch& on_switch) {
  const ops::Step plain = plain_step(size);
  const Tensor drafts = ops::greedy(backend_, drafter_->draft(plain.tree.tokens.flatten(), plain.places));
  ops::Step step{.places = plain.places, .tree = chains_.first(size)};
  step.tree.tokens = at::cat({plain.tree.tokens, drafts.view({size, -1})}, 1);
  const Stepped verified = target_.step(step, on_switch);
  const Tensor choices = ops::sample(backend_, verified.logits, sampling_, field(kKey, size), step.positions());
  const ops::Walk walk = ops::walk_tree(backend_, step.tree, choices);
  target_.keep(step, walk.paths, on_switch);
  drafter_->remember(verified.taps, step.places);  // the next round overwrites those of the rejected drafts
  const Tensor failed = has_failed(verified.logits).view({size, -1}).any(1);
  emitted_.narrow(0, 0, size).copy_(walk.emitted).select(1, 0).masked_fill_(failed, kNoToken);
  advance(walk.last, step.places.lengths + walk.counts);
}

void BatchPasses::choose(const Tensor& logits, const ops::Places& last) {
  const int64_t size = logits.size(0);
  const Tensor tokens = ops::sample(backend_, logits, sampling_, field(kKey, size), last.lengths);
  emitted_.narrow(0, 0, size).select(1, 0).copy_(tokens).masked_fill_(has_failed(logits), kNoToken);
  advance(tokens, last.lengths + 1);
}

void BatchPasses::advance(const Tensor& tokens, const Tensor& lengths) {
  const Tensor places = field(kPlace, tokens.size(0));
  const Tensor is_padding = places == 0;
  tokens_.index_copy_(0, places, tokens.masked_fill(is_padding, 0));
  lengths_.index_copy_(0, places, lengths.masked_fill(is_padding, 0));
}

}  // namespace blockdraft
