#include "train/distributed/exchange.h"
#include "train/distributed/receiver.h"

namespace blockdraft {

class ThreadExchangeGroup::Member final : public Exchange {
 public:
  Member(ThreadExchangeGroup& group, int64_t rank, at::Device device)
      : Exchange(rank, std::ssize(group.members_)), group_(group), device_(device), receiver_(device, group.links_) {}

  void reduce_scatter(const at::Tensor& whole) override {
    read_peers(whole, [&](int64_t /*peer*/, const Shared& theirs) {
      receiver_.add(shard(whole), shard(theirs.offered), theirs.ready);
    });
  }

  void all_gather(const at::Tensor& whole) override {
    read_peers(whole, [&](int64_t peer, const Shared& theirs) {
      receiver_.copy(shard(whole, peer), shard(theirs.offered, peer), theirs.ready);
    });
  }

 private:
  c10::Stream stream() const { return current_stream(device_); }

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
      read(peer, members[peer]);
    }
    members[rank()].done_reading = record_event(stream());
    group_.barrier_.arrive_and_wait();
    for (const Shared& member : members) member.done_reading.block(stream());
  }

  ThreadExchangeGroup& group_;
  at::Device device_;
  Receiver receiver_;
};

std::unique_ptr<Exchange> ThreadExchangeGroup::join(int64_t rank, at::Device device) {
  return std::make_unique<Member>(*this, rank, device);
}

}  // namespace blockdraft
