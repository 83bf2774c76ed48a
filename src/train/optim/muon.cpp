#include "train/optim/muon.h"

#include <ATen/ops/empty.h>

#include "ops/optim/muon.h"
#include "ops/optim/orthogonalise.h"
#include "train/optim/muon_work.h"

namespace blockdraft {
namespace {

constexpr double kMomentum = 0.95;
constexpr double kAdamWStepSize = 0.2;  // its root mean square

Shard slice(const Shard& shard, int64_t start, int64_t end) {
  const auto part = [&](const Tensor& all) { return all.slice(0, start, end); };
  const ops::AdamWState& state = shard.state;
  return {part(shard.gradient), {part(state.master), part(state.mean), part(state.variance)}, part(shard.weights)};
}

/// The [start, end) in `shard`, a view of a bucket, of each stretch of matrices that follow each other with no gap.
std::vector<std::pair<int64_t, int64_t>> matrix_ranges(const std::vector<Tensor>& matrices, const Tensor& shard) {
  std::vector<std::pair<int64_t, int64_t>> ranges;
  for (const Tensor& matrix : matrices) {
    if (!matrix.is_alias_of(shard)) continue;
    const int64_t offset = matrix.storage_offset() - shard.storage_offset();
    const int64_t start = std::max<int64_t>(offset, 0);
    const int64_t end = std::min(offset + matrix.numel(), shard.numel());
    if (start < end) ranges.emplace_back(start, end);
  }
  std::ranges::sort(ranges);
  std::vector<std::pair<int64_t, int64_t>> joined;
  for (const auto& [start, end] : ranges) {
    if (joined.empty() || joined.back().second != start) joined.emplace_back(start, end);
    joined.back().second = end;
  }
  return joined;
}

std::vector<Tensor> matrices_in(const DrafterConfig& config, const Buckets& buckets) {
  std::vector<Tensor> matrices;
  for (const auto& [name, parameter] : view_by_name(config.backbone(), buckets)) {
    if (parameter.dim() == 2) matrices.push_back(parameter);
  }
  return matrices;
}

}  // namespace

Muon::Muon(const DrafterConfig& config, const ops::Backend& backend, Exchange* peers, Buckets gradients,
           const std::vector<Shard>& shards)
    : backend_(backend),
      peers_(peers != nullptr && peers->size() > 1 ? peers : nullptr),
      gradients_(std::move(gradients)) {
  const std::vector<Tensor> matrices = matrices_in(config, gradients_);
  for (const Shard& shard : shards) {
    Parts& parts = parts_.emplace_back();
    int64_t done = 0;
    for (const auto& [start, end] : matrix_ranges(matrices, shard.gradient)) {
      if (done < start) parts.others.push_back(slice(shard, done, start));
      parts.matrices.push_back(slice(shard, start, end));
      done = end;
    }
    if (done < shard.gradient.numel()) parts.others.push_back(slice(shard, done, shard.gradient.numel()));
  }

  const std::vector<MuonWork> work = divide_muon_work(matrices, peers_ != nullptr ? peers_->size() : 1);
  const MuonWork& own = work[peers_ != nullptr ? peers_->rank() : 0];
  batches_ = own.batches;
  scratch_ = at::empty({own.scratch_elements}, backend.tensor_options().dtype(ops::orthogonalise_dtype(backend)));
  for (const MuonWork& theirs : work) {
    if (&theirs == &own) continue;
    for (const std::vector<Tensor>& batch : theirs.batches) unowned_.insert(unowned_.end(), batch.begin(), batch.end());
  }
}

void Muon::find_directions(const Update& update) const {
  for (size_t bucket = 0; bucket < parts_.size(); ++bucket) {
    for (const Shard& part : parts_[bucket].others) update.by_adamw(backend_, part);
    for (const Shard& part : parts_[bucket].matrices) {
      ops::muon_momentum(backend_, kMomentum, part.gradient, update.scale, part.state.mean);
    }
    if (peers_ != nullptr) peers_->all_gather(gradients_[bucket]);
  }
  for (const std::vector<Tensor>& batch : batches_) {
    const int64_t wide = std::max(batch.front().size(0), batch.front().size(1));
    ops::orthogonalise(backend_, batch, kAdamWStepSize * std::sqrt(wide), scratch_);
  }
  for (const Tensor& matrix : unowned_) matrix.zero_();  // so the sum over the workers is exactly the owner's result
}

void Muon::move(int bucket, const Update& update) const {
  if (peers_ != nullptr) peers_->reduce_scatter(gradients_[bucket]);
  for (const Shard& part : parts_[bucket].matrices) {
    ops::muon_step(backend_, {.learning_rate = update.rule.learning_rate, .weight_decay = update.rule.weight_decay},
                   part.gradient, update.scale, part.state.master, part.weights);
  }
}

MuonCost muon_cost(const DrafterConfig& config, int64_t shards) {
  const std::vector<MuonWork> work = divide_muon_work(matrices_in(config, allocate_buckets(config, at::kMeta)), shards);
  return {std::ranges::max(work, {}, &MuonWork::scratch_elements).scratch_elements,
          std::ranges::max(work, {}, &MuonWork::flops).flops};
}

}  // namespace blockdraft
