// A drafter's safetensors, which are alike in every layout.
#pragma once

#include "base/json.h"
#include "drafter/weights.h"
#include "target/vocabulary.h"

namespace blockdraft {

/// What a published drafter has less of than its DrafterConfig says. Its weights in memory are those of the whole
/// drafter, with zeros for the rows that are not stored.
struct Reductions {
  Tensor draft_tokens;  // [tokens] int64, of a reduced vocabulary: the only ones that it drafts
  Tensor head;          // [tokens, H]: its own head, for those
  bool lacks_confidence_head = false;

  /// The keys of config.json that say so.
  Json keys() const;
  /// What the drafter computes with. For a reduced vocabulary the head has its rows, and a bias that rules out the
  /// rest.
  Vocabulary applied_to(Vocabulary targets) const;
};

/// Dequantises what is quantised, and fits tables with a row for each token to the target's vocabulary. Refuses tensors
/// that are missing, misshapen, not finite or unknown. A confidence head that is not stored is left as it is.
Reductions read_drafter_weights(const Path& folder, const DrafterConfig& config, const Buckets& weights);

namespace io {

/// On the host, and in bf16 as engines expect.
NamedTensors tensors_to_store(const DrafterConfig& config, const Buckets& weights, const Reductions& reductions);

}  // namespace io
}  // namespace blockdraft
