#include "tools/doctor/link_checks.h"

#include <ATen/Functions.h>

#include "base/error.h"
#include "base/worker_threads.h"
#include "tools/doctor/rates.h"
#include "train/distributed/exchange.h"
#include "train/distributed/receiver.h"

namespace blockdraft::doctor {
namespace {

constexpr double kLinkSeconds = 0.05;
constexpr int64_t kLinkBytes = 64 << 20;
constexpr int64_t kExchangedElements = 1 << 25;  // in all
constexpr int64_t kPeriod = 1021;                // a prime, so that no two chunks or shards are alike
constexpr int kExchangeRounds = 3;

/// Returns the rate at which this worker received in the last round. The values are small whole numbers, so sums are
/// exact in any order, and they change with the round, so stale ones are noticed.
double exchange_pattern(Exchange& peers, at::Device device) {
  const int64_t shard_elements = kExchangedElements / peers.size();
  const at::Tensor pattern =
      at::arange(shard_elements * peers.size(), at::device(device).dtype(at::kInt)).remainder_(kPeriod).to(at::kFloat);
  double seconds = 0;
  int64_t wrong = 0;  // a worker that left early would hang the others
  for (int round = 0; round < kExchangeRounds; ++round) {
    const at::Tensor whole = pattern.add(peers.rank() + round);
    synchronize(current_stream(device));
    const double started = now_seconds();
    peers.reduce_scatter(whole);
    peers.all_gather(whole);
    synchronize(current_stream(device));
    seconds = now_seconds() - started;
    const at::Tensor expected = pattern.add(round).mul_(peers.size()).add_(peers.size() * (peers.size() - 1) / 2);
    wrong += whole.ne(expected).count_nonzero().item<int64_t>();
  }
  require(wrong == 0, "Worker ", peers.rank(), " on ", device, " got ", wrong, " of ",
          kExchangeRounds * pattern.numel(), " sums wrong.");
  return 2 * static_cast<double>(sizeof(float) * shard_elements * (peers.size() - 1)) / seconds;
}

std::string describe_exchange(int64_t workers, double bytes_per_second) {
  return concat(workers, " workers, each receiving ", gigabytes_per_second(bytes_per_second));
}

}  // namespace

LinkCheck check_link(at::Device from, at::Device to, const DirectCopy& copy) {
  LinkCheck result;
  result.check = run_check(concat("copy from ", from, " to ", to), [&] {
    const bool has_access = has_peer_access(from, to);
    const std::optional<std::string> fault = has_access ? link_fault(from, to, copy) : std::nullopt;
    const bool staged = fault || !has_access;
    const PeerLinks links({from}, {to}, staged);
    const at::Tensor source = at::arange(kLinkBytes / 4, at::device(from).dtype(at::kInt));
    const at::Tensor destination = at::zeros_like(source, at::device(to));
    const Event ready = record_event(current_stream(from));
    Receiver receiver(to, links);
    result.bytes_per_second =
        kLinkBytes * calls_per_second(to, kLinkSeconds, [&] { receiver.copy(destination, source, ready); });
    const std::string route =
        concat(gigabytes_per_second(result.bytes_per_second), staged ? " through the host" : " directly");
    require(destination.equal(at::arange(kLinkBytes / 4, destination.options())), "The data arrived wrong, at ", route,
            ".");
    require(!fault, "A direct copy failed: ", fault.value_or(""), ". Training copies at ", route,
            " instead. On PCIe, the usual causes are the IOMMU and ACS.");
    return route;
  });
  return result;
}

Check check_thread_exchange(const std::vector<at::Device>& workers, bool host_staging) {
  return run_check(host_staging ? "exchange between threads, through the host" : "exchange between threads", [&] {
    const std::stop_source stop;
    ThreadExchangeGroup group(std::ssize(workers), stop.get_token(), {workers, workers, host_staging});
    std::vector<std::unique_ptr<Exchange>> members;  // they outlive the threads, whose copies may still be running
    std::vector<double> rates(workers.size());
    const auto work = [&](size_t rank) {
      const c10::StreamGuard guard(new_stream(workers[rank]));
      rates[rank] = exchange_pattern(*members[rank], workers[rank]);
    };
    std::vector<std::function<void()>> others;
    for (size_t rank = 0; rank < workers.size(); ++rank) {
      members.push_back(group.join(static_cast<int64_t>(rank), workers[rank]));
      if (rank > 0) others.emplace_back([&work, rank] { work(rank); });
    }
    WorkerThreads(stop).run(others, [&] { work(0); });
    return describe_exchange(std::ssize(workers), std::ranges::min(rates));
  });
}

Check check_process_exchange(at::Device device, const std::string& process_group) {
  return run_check(concat("exchange between processes, by ", device.is_cpu() ? "Gloo" : "NCCL"), [&] {
    const c10::StreamGuard guard(new_stream(device));
    const std::unique_ptr<Exchange> peers = join_process_group(process_group);
    return describe_exchange(peers->size(), exchange_pattern(*peers, device));
  });
}

}  // namespace blockdraft::doctor
