#include <torch/csrc/distributed/c10d/GroupRegistry.hpp>

#include "base/error.h"
#include "train/distributed/exchange.h"

namespace blockdraft {
namespace {

class ProcessExchange final : public Exchange {
 public:
  explicit ProcessExchange(c10::intrusive_ptr<c10d::ProcessGroup> group)
      : Exchange(group->getRank(), group->getSize()), group_(std::move(group)) {}

  void reduce_scatter(const at::Tensor& whole) override {
    at::Tensor all = whole;
    at::Tensor own = shard(whole);
    complete([&] { return group_->_reduce_scatter_base(own, all); });
  }

  void all_gather(const at::Tensor& whole) override {
    at::Tensor all = whole.view(-1);
    at::Tensor own = shard(whole);
    complete([&] { return group_->_allgather_base(all, own); });
  }

 private:
  /// With NCCL only the stream waits.
  template <class Collective>
  static void complete(Collective start) {
    try {
      start()->wait();
    } catch (const c10::Error& error) {
      refuse_with(error.what_without_backtrace());
    } catch (const std::exception& error) {
      refuse_with(error.what());
    }
  }

  /// NCCL gives its reason only on the last line.
  [[noreturn]] static void refuse_with(const char* cause) {
    refuse(
        "Lost contact with another process of this run, or could not reach it. Its own log may have the cause. Run "
        "the same command to resume. torch.distributed reported:\n",
        cause);
  }

  c10::intrusive_ptr<c10d::ProcessGroup> group_;
};

}  // namespace

std::unique_ptr<Exchange> join_process_group(const std::string& name) {
  return std::make_unique<ProcessExchange>(c10d::resolve_process_group(name));
}

}  // namespace blockdraft
