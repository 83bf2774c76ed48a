#include <ATen/ops/empty.h>

#include "base/transfer.h"
#include "train/distributed/exchange.h"

namespace blockdraft {
namespace {

constexpr int64_t kInboxElements = 1 << 22;

}  // namespace

class ThreadExchangeGroup::Member final : public Exchange {
 public:
  Member(ThreadExchangeGroup& group, int64_t rank, at::Device device)
      : Exchange(rank, std::ssize(group.seats_)),
        group_(group),
        inbox_(at::empty({size() > 1 ? kInboxElements : 0}, at::device(device).dtype(at::kFloat))) {}

  void reduce_scatter(const at::Tensor& whole) override {
    read_peers(whole, [&](int64_t /*peer*/, const at::Tensor& theirs) {
      const auto sums = shard(whole).split(kInboxElements);
      const auto terms = shard(theirs).split(kInboxElements);
      for (size_t piece = 0; piece < sums.size(); ++piece) {
        const at::Tensor term = inbox_.narrow(0, 0, terms[piece].size(0));
        copy_on(stream(), term, terms[piece]);
        sums[piece].add_(term);
      }
    });
  }

  void all_gather(const at::Tensor& whole) override {
    read_peers(whole, [&](int64_t peer, const at::Tensor& theirs) {
      copy_on(stream(), shard(whole, peer), shard(theirs, peer));
    });
  }

 private:
  c10::Stream stream() const { return current_stream(inbox_.device()); }

  /// A buffer is read only once its owner has written it, and written again only once all have read it.
  template <class Read>
  void read_peers(const at::Tensor& whole, Read read) {
    if (size() == 1) return;
    auto& seats = group_.seats_;
    seats[rank()].offered = whole;
    seats[rank()].ready = record_event(stream());
    group_.gate_.arrive_and_wait();
    for (int64_t turn = 1; turn < size(); ++turn) {
      const int64_t peer = (rank() + turn) % size();  // each link carries one copy at a time
      seats[peer].ready.block(stream());
      read(peer, seats[peer].offered);
    }
    seats[rank()].done_reading = record_event(stream());
    group_.gate_.arrive_and_wait();
    for (const Seat& seat : seats) seat.done_reading.block(stream());
  }

  ThreadExchangeGroup& group_;
  at::Tensor inbox_;
};

std::unique_ptr<Exchange> ThreadExchangeGroup::join(int64_t rank, at::Device device) {
  return std::make_unique<Member>(*this, rank, device);
}

}  // namespace blockdraft
