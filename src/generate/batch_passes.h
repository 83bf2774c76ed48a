// The device's side of a batch. Each sequence's length and next token stay on the device, so a pass can be enqueued
// before the tokens of the one before it are known. Everything runs on the current streams.
#pragma once

#include <array>
#include <map>
#include <mutex>

#include "generate/cached_drafter.h"
#include "generate/lazy_graph.h"

namespace blockdraft {

/// A sequence's part in a pass.
struct PassRow {
  int32_t place = 0;  // in the caches
  int32_t deferred = 0;
  int64_t key = 0;  // of its random draws
};

/// In place of a token, where the target's logits were not finite.
constexpr int32_t kNoToken = -2;

class BatchPasses {
 public:
  /// `exclusive` is held while a graph is set up.
  BatchPasses(const Target& target, const Drafter* drafter, const CacheSize& size, const Sampling& sampling,
              std::mutex& exclusive);
  BatchPasses(const BatchPasses&) = delete;
  BatchPasses& operator=(const BatchPasses&) = delete;

  /// The next pass sees it.
  void map_page(bool sliding, int32_t place, int64_t index, int32_t page);
  void copy_page(bool sliding, int32_t from, int32_t to) const;

  /// That of the recurrent states, or zeros if there are none.
  const ops::DeltaShape& state_shape() const { return state_shape_; }
  // As in ops::DeltaCache.
  void copy_state(int64_t from, int64_t to) const;
  void settle_state(int64_t place, int64_t count) const;

  /// The rows that a step of `count` sequences has, with its padding.
  int64_t step_size(int64_t count) const;

  // Each returns the tokens that it adds, [rows, any] int32 with -1 after each row's last, until the next pass.
  /// The last of `rows` are those of the chunks, and any others take a plain step.
  Tensor prefill(const std::vector<PassRow>& rows, std::span<const Chunk> chunks);
  Tensor step(const std::vector<PassRow>& rows, bool speculates);

 private:
  enum Field : uint8_t { kPlace, kDeferred, kKey, kFields };

  void load(const std::vector<PassRow>& rows, int64_t size);
  void update_page_table(bool sliding);
  Tensor field(Field which, int64_t size) const { return fields_[which].narrow(0, 0, size); }
  ops::Step plain_step(int64_t size) const;
  void run_plain(int64_t size, const Graph::Switch& on_switch);
  void run_speculative(int64_t size, const Graph::Switch& on_switch);
  /// Chooses the token after each of `last`, and makes it the next.
  void choose(const Tensor& logits, const ops::Places& last);
  void advance(const Tensor& tokens, const Tensor& lengths);

  const ops::Backend& backend_;
  std::vector<ops::SharedBackend> stage_backends_;
  ops::DeltaShape state_shape_;
  Sampling sampling_;
  std::mutex& exclusive_;
  CachedTarget target_;
  std::optional<CachedDrafter> drafter_;

  std::array<std::map<int64_t, int32_t>, 2> changed_pages_;  // by their entry of the full and the sliding page table

  Tensor fields_;   // [kFields, sequences] int64, of the rows of a pass
  Tensor tokens_;   // [sequences] int32 by place: chosen, and not yet seen by the target
  Tensor lengths_;  // the same for the tokens in the caches
  Tensor emitted_;  // [sequences, kPathLength] int32
  ops::Tree roots_;
  ops::Tree chains_;
  GraphPool pool_;
  std::map<std::pair<int64_t, bool>, LazyGraph> steps_;  // by size, and by whether they speculate
};

}  // namespace blockdraft
