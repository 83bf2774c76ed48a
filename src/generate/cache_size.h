// How large the caches of decoding are, worked out from configs alone.
#pragma once

#include "drafter/config.h"
#include "ops/decode/kv_cache.h"
#include "target/target.h"

namespace blockdraft {

struct CacheSize {
  int64_t sequences = 1;  // places for recurrent states, and rows of the page table
  int64_t pages = 1;
  int64_t pages_per_sequence = 1;
  int64_t tree_nodes = 0;        // of all sequences in a step that is more than one node wide
  int64_t window_pages = pages;  // of the sliding layers, which have pages of their own

  /// For passes of at most `pass_tokens`.
  static CacheSize for_one_sequence(const TargetConfig& target, int64_t tokens, int64_t pass_tokens,
                                    int64_t tree_nodes = 0);
};

int64_t pages_for(int64_t tokens);
/// The first page that a sliding layer reads for the token at `position`.
int64_t first_page_seen(int64_t position, int64_t window);

/// In bytes. A sequence and a tree's node include their logits.
struct CacheCosts {
  CacheCosts(const TargetConfig& target, const DrafterConfig* drafter, ops::Precision precision);

  int64_t of(const CacheSize& size) const {
    return size.sequences * sequence + size.pages * page + size.window_pages * window_page +
           size.tree_nodes * tree_node;
  }

  int64_t state = 0;  // the recurrent part of `sequence`
  int64_t sequence = 0;
  int64_t page = 0;
  int64_t window_page = 0;
  int64_t tree_node = 0;
  int64_t window = 0;  // in tokens; 0 if no layer slides
};

/// The memory that is left for caches, of `free_bytes`, while passes of `tokens` tokens run.
int64_t room_for_caches(const TargetConfig& target, ops::Precision precision, int64_t free_bytes, int64_t tokens);

/// The room for a target's caches on each of its devices.
class CacheRoom {
 public:
  CacheRoom() = default;
  /// On the devices as they now are, for one of `batches` that share them equally and run passes of `pass_tokens`.
  CacheRoom(const Target& target, const DrafterConfig* drafter, int64_t pass_tokens, int64_t batches = 1);

  /// Adds a stage's caches to its device. The first stage's include the logits, and those of any drafter.
  void add(const TargetConfig& target, LayerRange layers, const DrafterConfig* drafter, ops::Precision precision,
           at::Device device, int64_t room);

  bool holds(const CacheSize& size) const;
  /// Refuses a sequence of `tokens` tokens, whose caches have this size, unless they fit.
  void require_for(const CacheSize& size, int64_t tokens) const;

 private:
  struct OnDevice {
    at::Device device = at::kCPU;
    int64_t room = 0;
    std::vector<CacheCosts> stages;

    int64_t bytes_for(const CacheSize& size) const;
  };

  std::vector<OnDevice> devices_;
};

}  // namespace blockdraft
