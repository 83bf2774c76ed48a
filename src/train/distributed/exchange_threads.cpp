#include <ATen/ops/empty.h>

#include "base/transfer.h"
#include "train/distributed/exchange.h"

namespace blockdraft {
namespace {

constexpr int64_t kReceivedElements = 1 << 22;

}  // namespace

class ThreadExchangeGroup::Member final : public Exchange {
 public:
  Member(ThreadExchangeGroup& group, int64_t rank, at::Device device)
      : Exchange(rank, std::ssize(group.members_)),
        group_(group),
        received_(at::empty({size() > 1 ? kReceivedElements : 0}, at::device(device).dtype(at::kFloat))) {}

  void reduce_scatter(const at::Tensor& whole) override {
    read_peers(whole, [&](int64_t /*peer*/, const at::Tensor& theirs) {
      const auto sums = shard(whole).split(kReceivedElements);
      const auto terms = shard(theirs).split(kReceivedElements);
      for (size_t chunk = 0; chunk < sums.size(); ++chunk) {
        const at::Tensor term = received_.narrow(0, 0, terms[chunk].size(0));
        copy_on(stream(), term, terms[chunk]);
        sums[chunk].add_(term);
      }
    });
  }

  void all_gather(const at::Tensor& whole) override {
    read_peers(whole, [&](int64_t peer, const at::Tensor& theirs) {
      copy_on(stream(), shard(whole, peer), shard(theirs, peer));
    });
  }

 private:
  c10::Stream stream() const { return current_stream(received_.device()); }

  /// A buffer is read only once its owner has written it, and written again only once all have read it.
  template <class Read>
  void read_peers(const at::Tensor& whole, Read read) {
    if (size() == 1) return;
    auto& members = group_.members_;
    members[rank()].offered = whole;
    members[rank()].ready = record_event(stream());
    group_.barrier_.arrive_and_wait();
    for (int64_t turn = 1; turn < size(); ++turn) {
      const int64_t peer = (rank() + turn) % size();  // each link carries one copy at a time
      members[peer].ready.block(stream());
      read(peer, members[peer].offered);
    }
    members[rank()].done_reading = record_event(stream());
    group_.barrier_.arrive_and_wait();
    for (const Shared& member : members) member.done_reading.block(stream());
  }

  ThreadExchangeGroup& group_;
  at::Tensor received_;
};

std::unique_ptr<Exchange> ThreadExchangeGroup::join(int64_t rank, at::Device device) {
  return std::make_unique<Member>(*this, rank, device);
}

}  // namespace blockdraft
